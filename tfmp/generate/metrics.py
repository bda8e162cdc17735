"""BLEU and chrF from sacreBLEU, with the tokeniser that the target language needs."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import langcodes
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from tfmp.data.readers.inline_codes import FORMATTING_TAG
from tfmp.errors import InputError
from tfmp.generate.sentences import is_visible
from tfmp.logs import log

_RESAMPLES = 1000
# By ISO 15924 script. BLEU's usual tokeniser splits on spaces, which these go without, or nearly so.
_TOKENISERS = {
    **dict.fromkeys(("Hans", "Hant", "Hani"), "zh"),
    "Jpan": "ja-mecab",
    "Kore": "ko-mecab",
    "Hang": "ko-mecab",
    **dict.fromkeys(("Thai", "Laoo", "Khmr", "Mymr", "Tibt"), "char"),
}
_UNSPACED_LETTERS = {
    "zh": re.compile("[\u3400-\u9fff]"),
    "char": re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]"),  # Thai to Myanmar, Khmer, and kana
}


def bleu_tokeniser(language: str | None, references: Sequence[str] = ()) -> str:
    """By the script of a language's code or name, or else by the references' own."""
    if tokeniser := _TOKENISERS.get(_script_of(language or "") or ""):
        return tokeniser
    text = "".join(references[:1000])
    letters = Counter({name: len(pattern.findall(text)) for name, pattern in _UNSPACED_LETTERS.items()})
    if 2 * letters.total() <= sum(map(str.isalpha, text)):
        return "13a"
    tokeniser = "zh" if letters["zh"] > 10 * letters["char"] else "char"
    log.warning(
        f"The references are written without spaces, so BLEU uses its {tokeniser} tokeniser. "
        "Set `data.target_language` to a language code to choose by that."
    )
    return tokeniser


def _script_of(language: str) -> str | None:
    """None for what is no language: the key may just name a column."""
    found = None
    with suppress(ValueError, LookupError):
        found = langcodes.get(language) if langcodes.tag_is_valid(language) else langcodes.find(language)
    if found is None or not found.language:
        return None
    return found.prefer_macrolanguage().maximize().script


def _plain(texts: Sequence[str]) -> list[str]:
    """A memory's formatting is no text, and would count as three right words a tag."""
    return [FORMATTING_TAG.sub("", text) for text in texts]


def _without_blanks(references: Sequence[Sequence[str]]) -> list[Any]:
    """A blank reference is none, where the line has another. As the closest in length, it would undo the brevity
    penalty.
    """
    by_line = [
        [text if is_visible(text) else None for text in texts] for texts in zip(*map(_plain, references), strict=True)
    ]
    return list(map(list, zip(*(texts if any(texts) else ["", *texts[1:]] for texts in by_line), strict=True)))


class TextMetrics:
    """With `may_substitute`, a missing MeCab is told and not refused: in training, BLEU only ranks checkpoints."""

    def __init__(
        self, target_language: str | None, references: Sequence[str] = (), may_substitute: bool = False
    ) -> None:
        self.language, tokeniser = target_language, bleu_tokeniser(target_language, references)
        logging.getLogger("sacrebleu").setLevel(logging.ERROR)
        try:
            bleu = BLEU(tokenize=tokeniser)
        except RuntimeError as error:
            problem = (
                f"BLEU for {target_language} needs the {tokeniser} tokeniser. "
                f"Install it with `pip install 'sacrebleu[{tokeniser[:2]}]'`."
            )
            if not may_substitute:
                raise InputError(problem) from error
            log.warning(f"{problem} Until then, this run's BLEU counts characters, and compares with no other.")
            bleu = BLEU(tokenize=(tokeniser := "char"))
        self._metrics = {"bleu": bleu, "bleu_lowercase": BLEU(tokenize=tokeniser, lowercase=True), "chrf": CHRF()}

    def measure(self, translations: Sequence[str], *references: Sequence[str]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            results[name] = metric.corpus_score(_plain(translations), _without_blanks(references)).score
            results[f"{name}_signature"] = str(metric.get_signature())
        return results

    def compare(
        self, ours: Sequence[str], theirs: Sequence[str], references: Sequence[Sequence[str]]
    ) -> dict[str, Any]:
        """By sacreBLEU's paired bootstrap. A p-value is how often chance alone would give so large a difference."""
        systems: list[tuple[str, Sequence[str]]] = [("theirs", _plain(theirs)), ("ours", _plain(ours))]
        named = {name: self._metrics[name] for name in ("bleu", "chrf")}
        outcomes: Any = PairedTest(systems, named, _without_blanks(references), "bs", _RESAMPLES)()[1]
        comparison: dict[str, Any] = {"resamples": _RESAMPLES, "same_translations": sum(map(str.__eq__, ours, theirs))}
        for name, (before, after) in zip(named, list(outcomes.values())[1:], strict=True):
            # For equal scores sacreBLEU can count no resample as further apart, and then gives its smallest p-value.
            p_value = 1.0 if after.score == before.score else float(after.p_value)
            intervals = {"interval": float(after.ci), "their_interval": float(before.ci)}
            comparison[name] = {"difference": after.score - before.score, "p_value": p_value, **intervals}
        return comparison
