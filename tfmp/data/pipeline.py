"""A tokenizer.json, which the `tokenizers` library runs. It only splits and joins: the ids are the token table's."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tokenizers

from tfmp.errors import InputError

PIPELINE_FILE = "tokenizer.json"
_STEPS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}  # and their lists


def load_pipeline(content: bytes, name: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:  # the library raises no narrower kind
        raise InputError(f"{name} is no tokenizer that `tokenizers` can load ({error}). Download it again.") from error


class Pipeline:
    def __init__(self, content: bytes, signs: Collection[str], unknown: str, continues: bool = False) -> None:
        """No text gives one of `signs`, however it is spelt. Text that `continues` other text gets no first space."""
        self.content = content
        parts = json.loads(content) | dict.fromkeys(("post_processor", "truncation", "padding")) | {"added_tokens": []}
        model = parts["model"]
        if _is_unigram(parts):  # which finds its signs inside words, unless they hold a space
            model["vocab"] = [[f" {p}" if p in signs else p, score] for p, score in model["vocab"]]
        elif continues:
            model["merges"] = [pair for pair in model["merges"] if "".join(pair).replace(" ", "") not in signs]
            model["unk_token"] = unknown  # with none, a character that has no piece would vanish
            model["vocab"].setdefault(unknown, max(model["vocab"].values()) + 1)
        if continues:
            parts |= {key: _without_prefix_space(parts.get(key)) for key in _STEPS}
        self._tokenizer = load_pipeline(json.dumps(parts).encode(), PIPELINE_FILE)

    def split(self, texts: list[str]) -> list[list[str]]:
        return [encoding.tokens for encoding in self._tokenizer.encode_batch(texts)]

    def join(self, pieces: list[str]) -> str:
        return self._tokenizer.decoder.decode(pieces) if self._tokenizer.decoder else " ".join(pieces)

    def normalize(self, texts: list[str]) -> list[str]:
        return list(map(self._tokenizer.normalizer.normalize_str, texts)) if self._tokenizer.normalizer else texts


def _without_prefix_space(step: dict[str, Any] | None) -> dict[str, Any] | None:
    if step is None or step["type"] == "Prepend" or (step["type"] == "Strip" and step.get("start")):
        return None
    if step["type"] == "Metaspace":
        return {key: value for key, value in step.items() if key != "add_prefix_space"} | {"prepend_scheme": "never"}
    inner = {key: list(filter(None, map(_without_prefix_space, step[key]))) for key in _STEPS.values() if key in step}
    return step | inner | ({"add_prefix_space": False} if step["type"] == "ByteLevel" else {})


def with_prepend_scheme(content: bytes, scheme: str) -> bytes:
    """Says where a converted SentencePiece model puts a space before text, which older files leave to their class."""
    parts = json.loads(content)
    step = parts["pre_tokenizer"] or {"type": "Metaspace", "replacement": "\u2581", "split": False}
    if step["type"] != "Metaspace":
        return content
    step = {key: value for key, value in step.items() if key != "add_prefix_space"} | {"prepend_scheme": scheme}
    parts |= {"normalizer": _without_prefix_space(parts["normalizer"]), "pre_tokenizer": step}
    return json.dumps(parts, ensure_ascii=False).encode()


def unigram_pipeline(pieces: Sequence[tuple[str, float]], unknown_id: int, rules: bytes) -> tokenizers.Tokenizer:
    """What a SentencePiece model with those pieces and those rules of normalisation does."""
    built = tokenizers.Tokenizer(tokenizers.models.Unigram(list(pieces), unknown_id, False))
    if rules:
        built.normalizer = tokenizers.normalizers.Precompiled(rules)
    steps = [tokenizers.pre_tokenizers.WhitespaceSplit(), tokenizers.pre_tokenizers.Metaspace()]
    built.pre_tokenizer, built.decoder = tokenizers.pre_tokenizers.Sequence(steps), tokenizers.decoders.Metaspace()
    return built


def with_characters(content: bytes, characters: Iterable[str]) -> bytes:
    """Each gets a piece that is rarer than any other, so text which had pieces is split as before."""
    parts = json.loads(content)
    vocabulary = parts["model"]["vocab"]
    lowest = min(score for _, score in vocabulary) if _is_unigram(parts) else None
    for character in sorted(characters):
        if lowest is None:
            vocabulary.setdefault(character, max(len(vocabulary), 1 + next(reversed(vocabulary.values()))))
        else:
            vocabulary.append([character, lowest])
    return json.dumps(parts, ensure_ascii=False).encode()


def with_ids(content: bytes, tokens: Sequence[str], special: Collection[str], tags: Collection[str]) -> bytes:
    parts = json.loads(content)
    scores = dict(parts["model"]["vocab"])
    if _is_unigram(parts):
        parts["model"]["vocab"] = [[token, scores.get(token, 0.0)] for token in tokens]
    else:
        parts["model"]["vocab"] = {token: index for index, token in enumerate(tokens)}
    known = set(tokens)
    parts["added_tokens"] = [token for token in parts["added_tokens"] if token["content"] in known]
    tokenizer = load_pipeline(json.dumps(parts).encode(), PIPELINE_FILE)
    listed = {token["content"] for token in parts["added_tokens"]}
    tokenizer.add_special_tokens([token for token in special if token not in listed])
    tokenizer.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in tags if tag not in listed])
    return str(tokenizer.to_str()).encode()


def _is_unigram(parts: dict[str, Any]) -> bool:
    """Older files do not name their model's type."""
    return isinstance(parts["model"]["vocab"], list)
