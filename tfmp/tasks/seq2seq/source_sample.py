"""What the training sources say of how the model must later be given its input."""

import re
from collections import Counter
from collections.abc import Sequence

from tfmp.config import Config
from tfmp.data.dataset import Dataset
from tfmp.data.held_out import HeldOut
from tfmp.data.token_cache import for_corpus
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError
from tfmp.generate.sentences import sentence_ends
from tfmp.generate.source_tags import SourceTags, language_codes
from tfmp.logs import log

_SAMPLED = 1000
_TAGGED_SHARE = 0.005
_PARAGRAPH_SHARE = 1 / 3  # corpora of sentences have a few such lines too


def with_decoding_for(config: Config, earlier: Config | None, dataset: Dataset, tokenizers: Tokenizers) -> Config:
    """Settles the `decoding` keys that are not stated. A run that resumes keeps those of its `earlier` config."""
    settled: dict[str, object] = {}
    sample = _sample(config, dataset, tokenizers)
    if "source_tags" not in config.decoding.model_fields_set:
        settled["source_tags"] = _instructing_tags(sample)
    if "split_sentences" not in config.decoding.model_fields_set:
        if earlier and "split_sentences" in earlier.decoding.model_fields_set:
            settled["split_sentences"] = earlier.decoding.split_sentences
        elif (share := sum(bool(sentence_ends(text)) for text, _ in sample) / len(sample)) >= _PARAGRAPH_SHARE:
            settled["split_sentences"] = False
            log.info(f"{share:.0%} of the sources hold several sentences, so this run will translate lines whole")
    prefixes = {corpus.source_prefix or None for corpus in config.data.train}
    may_take_prefix = earlier is None or earlier.decoding.source_prefix in prefixes
    if config.decoding.source_prefix is None and len(prefixes) == 1 and may_take_prefix:
        settled["source_prefix"] = prefixes.pop()
    return config.model_copy(update={"decoding": config.decoding.model_copy(update=settled)})


def require_language_codes(
    config: Config, dataset: Dataset, tokenizers: Tokenizers, eval_sets: Sequence[HeldOut]
) -> None:
    """A multilingual model must be told its target language, in training and in evaluation."""
    codes = language_codes(tokenizers.source)
    ids = {tokenizers.source.tokens.index(code) for code in codes}
    for corpus, kept in zip(config.data.train, dataset.kept_by_part, strict=True) if codes else ():
        sample = kept[:: len(kept) // _SAMPLED + 1]
        if corpus.source_prefix != "" and not any(ids.intersection(dataset.corpus.source[i].tolist()) for i in sample):
            raise InputError(
                f"The sources of {corpus} do not say what to translate them into. The model needs one of these before "
                f"each: {', '.join(codes)}. Give the corpus one, as in `source_prefix: '{codes[0]} '`, or "
                "`source_prefix: ''` to train it to do without."
            )
    tags = SourceTags.of(config, tokenizers.source)
    for each in eval_sets:
        for_corpus(tokenizers, each.corpus, config.data)
        if number := tags.first_without_choice(source for source, _ in each.pairs):
            raise InputError(
                f"Pair {number} of {each.corpus} does not say what to translate it into. Give that set of `data.eval` "
                f"a `source_prefix` with one of {', '.join(tags.choices)}."
            )


def _sample(config: Config, dataset: Dataset, tokenizers: Tokenizers) -> list[tuple[str, str]]:
    """Pairs as the model sees them, less any prefix."""
    stride, pairs = dataset.pairs_kept // _SAMPLED + 1, list[tuple[str, str]]()
    for corpus, kept in zip(config.data.train, dataset.kept_by_part, strict=True):
        told = for_corpus(tokenizers, corpus, config.data)
        prefix = told.source.decode(told.source.encode([(corpus.source_prefix or "").strip()])[0])
        texts = (told.source_text(dataset.corpus.source[i].tolist()) for i in kept[::stride])
        sources = [text.removeprefix(prefix).lstrip(" ") if prefix else text for text in texts]
        targets = tokenizers.target.decode_all([dataset.corpus.target[i].tolist()[:-1] for i in kept[::stride]])
        pairs += zip(sources, targets, strict=True)
    return pairs


def _instructing_tags(pairs: Sequence[tuple[str, str]]) -> tuple[str, ...]:
    """Those that begin many sources, are never closed, and are in no target."""
    counts = Counter(tag for source, _ in pairs for tag in re.findall(r"<\w+>", re.split(r"[^<>\w ]| \w", source)[0]))
    sources, targets = map("".join, zip(*pairs, strict=True))
    many = [tag for tag, count in counts.items() if count >= max(2, _TAGGED_SHARE * len(pairs))]
    return tuple(sorted(tag for tag in many if tag not in targets and f"</{tag[1:]}" not in sources))
