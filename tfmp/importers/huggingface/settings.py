"""What a model's settings say beside its architecture: its converter, and how it is meant to be decoded."""

import re
from pathlib import Path
from typing import Any

from tfmp.data.language_codes import Languages, code_in
from tfmp.data.token_table import TokenTable
from tfmp.errors import InputError
from tfmp.generate.source_tags import LANGUAGE_CODE
from tfmp.logs import log
from tfmp.models.huggingface import Converter, HuggingFaceFile, TokenizerConfig, all_converters, read_json

# Settings of `generate` that change its output and that tfmp does not take over, each with the value that is no change.
_NOT_CARRIED = {
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    "repetition_penalty": 1.0,
    "do_sample": False,
}


class _Task(HuggingFaceFile):
    prefix: str = ""


class Settings(HuggingFaceFile, extra="allow"):
    """Of config.json, which older models also keep their generation settings in, or of generation_config.json."""

    model_type: str | None = None
    auto_map: dict[str, Any] | None = None
    prefix: str | None = None
    task_specific_params: dict[str, _Task] | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    renormalize_logits: bool | None = None
    bad_words_ids: list[list[int]] | None = None
    forced_bos_token_id: int | None = None
    suppress_tokens: list[int] | None = None

    @classmethod
    def of(cls, folder: Path) -> "Settings":
        model = read_json(folder / "config.json", cls)
        generation = read_json(folder / "generation_config.json", cls, cls())
        return model.model_copy(update={key: value for key, value in generation if value is not None})

    def converter(self, name: str) -> Converter[Any]:
        if (converter := all_converters().get(self.model_type or "")) is None:
            kind = f"of the type {self.model_type!r}" if self.model_type else "whose config.json has no `model_type`"
            known = ", ".join(f"{each.title} (`{each.model_type}`)" for each in all_converters().values())
            raise InputError(f"{name} is a model {kind}, and tfmp imports {known}. Choose one of those.")
        if self.auto_map:
            raise InputError(
                f"{name} brings its own code (`auto_map` in config.json), and tfmp runs none. "
                f"Choose a plain {converter.architecture}."
            )
        return converter

    def decoding(self, prefix: str | None, source: TokenTable) -> dict[str, Any]:
        for key, neutral in _NOT_CARRIED.items():
            if (value := getattr(self, key, None)) not in (None, neutral):
                log.warning(f"The model asks for `{key}: {value}` when it generates. tfmp's search does without it.")
        if self.forced_bos_token_id is not None and self._forced_token(source) not in source.silent:
            log.warning("The model asks for a `forced_bos_token_id` when it generates. tfmp's search does without it.")
        if prefix is None and (self.prefix or "").strip():  # BART's is a space, which its tokenizer does not add
            prefix = self.prefix
        codes = [tag for tag in source.tags if re.fullmatch(LANGUAGE_CODE, tag)]
        for code in re.findall(LANGUAGE_CODE, prefix or "") if codes else ():
            if code not in codes:
                raise InputError(
                    f"This model has no language code {code}. Give --source_prefix one of {', '.join(codes)}."
                )
        if prefix is None and len(codes) == 1:
            prefix = f"{codes[0]} "
        tasks = [task.prefix for name, task in (self.task_specific_params or {}).items() if name.startswith("translat")]
        if prefix is None and any(tasks):
            log.warning(
                f"This model expects its task before each source, such as {tasks[0]!r}. Pass that as --source_prefix, "
                "here or when you translate."
            )
        search = {"beam_size": self.num_beams, "length_penalty": self.length_penalty}
        return search | {"source_prefix": prefix or None, "renormalize_logits": self.renormalize_logits}

    def languages(self, options: TokenizerConfig, table: TokenTable) -> Languages:
        """Those of a model that was tuned for one direction. Any other's `src_lang` is only a class's default."""
        forced = self._forced_token(table)
        target = code_in(forced) if forced and forced in (table.languages or ()) else options.tgt_lang
        source = options.src_lang if target else None
        return options.source_lang or source, options.target_lang or target

    def _forced_token(self, table: TokenTable) -> str | None:
        return dict(enumerate(table.tokens)).get(-1 if self.forced_bos_token_id is None else self.forced_bos_token_id)

    def with_bans(self, table: TokenTable) -> TokenTable:
        """OPUS-MT bans its padding token, which was never trained and can score highest."""
        words = [*(self.bad_words_ids or []), *([index] for index in self.suppress_tokens or [])]
        single = [word[0] for word in words if len(word) == 1 and 0 <= word[0] < len(table.tokens)]
        if len(single) < len(words):
            log.warning("The model's `bad_words_ids` bans sequences of tokens. tfmp's search bans only single ones.")
        banned = dict.fromkeys(table.tokens[index] for index in single if table.tokens[index] != table.end)
        return table.model_copy(update={"banned": tuple(banned)})
