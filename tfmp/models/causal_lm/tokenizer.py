"""A language model's tokenizer: which tokens are no text, which end an answer, and what goes around a prompt."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers as library

from tfmp.data.pipeline import PIPELINE_FILE, load_pipeline, with_prepend_scheme
from tfmp.data.token_table import Chat
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError
from tfmp.logs import log
from tfmp.models.causal_lm.chat import render
from tfmp.models.huggingface import AddedToken, HuggingFaceFile, TheirTokenizer, read_file, read_json, token_table

TEMPLATE_FILE = "chat_template.jinja"
_SIGNS = ("bos_token", "eos_token", "pad_token", "unk_token")


class _NamedTemplate(HuggingFaceFile):
    name: str
    template: str


class _Options(HuggingFaceFile):
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    chat_template: str | list[_NamedTemplate] | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None

    def signs(self) -> dict[str, str]:
        stated = {key: sign for key in _SIGNS if (sign := getattr(self, key))}
        return {key: sign if isinstance(sign, str) else sign.content for key, sign in stated.items()}


def read_tokenizer(folder: Path, size: int, end_ids: Sequence[int]) -> TheirTokenizer:
    content = read_file(folder / PIPELINE_FILE)
    theirs = load_pipeline(content, str(folder / PIPELINE_FILE))
    options = read_json(folder / "tokenizer_config.json", _Options, _Options())
    ids, template = theirs.get_vocab(), _template(folder, options)
    added = {token.content: token for token in theirs.get_added_tokens_decoder().values()}
    # Gemma's text models have no row for the token that stands for an image.
    tokens = {index: token for token, index in ids.items() if index < size or token not in added}
    added = {token: each for token, each in sorted(added.items(), key=lambda x: ids[x[0]]) if ids[token] < size}
    signs = {key: sign for key, sign in options.signs().items() if ids.get(sign, size) < size}
    ends = [*filter(None, [signs.get("eos_token")]), *(tokens[index] for index in end_ids if index in tokens)]
    is_markup = re.compile(r"<\S+>|\[\S+\]").fullmatch
    controls = [t for t, each in added.items() if each.special or (is_markup(t) and t in (template or ""))]
    controls = list(dict.fromkeys([*controls, *signs.values(), *ends]))
    chat = _chat(theirs, template, signs, controls, folder, ends)
    if not ends:
        raise InputError(f"{folder} names no end token. Add `eos_token` to its tokenizer_config.json.")
    for token in (each for each in added.values() if each.content in chat.before + chat.after):
        if token.lstrip or token.rstrip:
            raise InputError(
                f"{folder / PIPELINE_FILE}: {token.content} has `lstrip` or `rstrip`, which tfmp does not have. "
                "Turn those off there."
            )
    if theirs.encode("a", add_special_tokens=False).tokens[0] != "a":
        scheme = "never" if options.add_prefix_space is False else "always" if options.legacy else "first"
        content = with_prepend_scheme(content, scheme)  # since an export's class goes by the file alone
        chat = chat if scheme == "never" else _with_prefix_spaces(chat, controls, after_each=scheme == "always")
    table = token_table(
        tokens,
        size,
        ids[signs.get("bos_token", ends[0])],
        ids[ends[0]],
        signs.get("unk_token", controls[-1]),
        [token for token in added if token not in controls],
        folder,
        controls=tuple(controls),
        chat=chat.model_copy(update={"other_ends": tuple(dict.fromkeys(end for end in ends if end != ends[0]))}),
    )
    return TheirTokenizer({PIPELINE_FILE: content}, table, table)


def _template(folder: Path, options: _Options) -> str | None:
    if (path := folder / TEMPLATE_FILE).exists():
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise InputError(f"{path} is not UTF-8. Save it as that, or download it again.") from error
    stated = options.chat_template or read_json(folder / "chat_template.json", _Options, _Options()).chat_template
    if not isinstance(stated, list):
        return stated
    if "default" not in (named := {each.name: each.template for each in stated}):
        raise InputError(f"{folder} has the chat templates {', '.join(named)}. Name the one to use `default`.")
    return named["default"]


def _chat(
    theirs: library.Tokenizer,
    template: str | None,
    signs: dict[str, str],
    controls: Sequence[str],
    folder: Path,
    ends: list[str],
) -> Chat:
    """The token that closes the template's answer goes first in `ends`, if it is among them."""
    if template:
        before, after, lead, closing, trims = render(template, signs, str(folder))
        closer = max((token for token in controls if closing.lstrip().startswith(token)), key=len, default=None)
        chat = Chat(template=template, before=before, after=after, lead=lead, trims=trims, signs=signs)
        if closer and ends and closer not in ends:  # a base model, such as Qwen's, may never have learnt to write it
            log.info(f"The template's {closer} is none of the model's end tokens, so training teaches {ends[0]}")
            return chat.model_copy(update={"line_ends": (closer,)})
        ends[:0] = filter(None, [closer])
        return chat
    encoded = theirs.encode("a")
    opening = encoded.tokens[: encoded.special_tokens_mask.index(0)]
    texts = theirs.decode_batch([[index] for index in range(theirs.get_vocab_size())])
    line_ends = tuple(theirs.id_to_token(index) for index, text in enumerate(texts) if "\n" in text)
    return Chat(before="".join(opening), signs=signs, line_ends=line_ends)


def _with_prefix_spaces(chat: Chat, controls: Sequence[str], after_each: bool) -> Chat:
    """SentencePiece's kin put a space before a text, and `legacy` ones after each special token too."""
    if not chat.template:
        return chat.model_copy(update={"before": f"{chat.before} "})
    special = "|".join(map(re.escape, controls))
    place = re.compile(f"(^{f'|{special}' * after_each})(?! |{special})")
    before, after = place.sub(r"\1 ", f"{chat.before}\0{chat.after}").split("\0")
    return chat.model_copy(
        update={"before": before, "after": after.rstrip(" "), "lead": chat.lead or " " * after.endswith(" ")}
    )


def write_tokenizer(tokenizers: Tokenizers, folder: Path) -> dict[str, Any]:
    """Returns its keys of tokenizer_config.json."""
    target = tokenizers.target
    assert target.pipeline and target.chat
    (folder / PIPELINE_FILE).write_bytes(target.pipeline_with_ids())
    if target.chat.template:
        (folder / TEMPLATE_FILE).write_text(target.chat.template, encoding="utf-8")
    is_legacy = (json.loads(target.pipeline.content)["pre_tokenizer"] or {}).get("prepend_scheme") == "always"
    return {"tokenizer_class": "PreTrainedTokenizerFast", "legacy": is_legacy, **target.chat.signs}
