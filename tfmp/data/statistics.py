"""What is known about a training set: `tfmp prepare` reports it, and both it and `tfmp train` warn of it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tfmp.config import DataConfig
from tfmp.data.alignment import Misalignment, find_misalignment
from tfmp.data.dataset import Dataset, seeded
from tfmp.data.filters import text_hashes, would_drop
from tfmp.data.held_out import HeldOut, held_out_texts
from tfmp.data.memo import remembered
from tfmp.data.readers.sides import Sides
from tfmp.data.readers.two_files import warnings_about_names
from tfmp.data.tokenized import Sentences
from tfmp.data.tokenizer import Tokenizers
from tfmp.logs import log

_FORMAT = 4
_PACKED_SAMPLE = 32_768
_MANY_DROPPED, _MANY_UNKNOWN, _MANY_BYTES = 0.05, 0.01, 0.1


def corpus_statistics(
    dataset: Dataset, tokenizers: Tokenizers, eval_sets: Sequence[HeldOut], data: DataConfig
) -> dict[str, Any]:
    """Logs every warning, and returns the report."""
    parts, corpora = dataset.corpus.parts, [*data.train, *(each.corpus for each in eval_sets)]
    pieces = max(1, sum(part.pieces for part in parts))
    texts = [[part.prefix for part in parts], [each.pairs for each in eval_sets]]
    key = [_FORMAT, dataset.digest, tokenizers.digest, data.filters, data.length_limits, texts, dataset.is_joined]
    measured = remembered("surveys", key, lambda: _measure(dataset, tokenizers, eval_sets, data))
    report = {
        "pairs_read": dataset.pairs_read,
        "pairs_kept": dataset.pairs_kept,
        "dropped": dataset.dropped,
        "truncated": dataset.truncated,
        "unknown_rate": sum(part.unknown_pieces for part in parts) / pieces,
        "byte_rate": sum(part.byte_pieces for part in parts) / pieces,
        "altered_targets": sum(part.altered_targets for part in parts),
        "source_vocab_size": len(tokenizers.source),
        "target_vocab_size": len(tokenizers.target),
        "eval_pairs": sum(len(each.pairs) for each in eval_sets) or None,
        **measured,
        "eval_in_train": sum(measured["eval_in_train"]) if eval_sets else None,
        "misaligned": [
            {"corpus": str(corpus), **found}
            for corpus, found in zip(corpora, measured["misaligned"], strict=False)
            if found
        ],
    }
    for warning in _warnings(report, dataset, data):
        log.warning(warning)
    for held_out, seen in zip(eval_sets, measured["eval_in_train"], strict=True):
        if seen:
            log.warning(
                f"{seen:,} of the {len(held_out.pairs):,} pairs of {held_out.corpus} also occur in training, on "
                "one side or both, which flatters its scores. Set `data.filters.eval_overlap: true` to drop them."
            )
    return report


def _warnings(report: dict[str, Any], dataset: Dataset, data: DataConfig) -> Iterator[str]:
    for corpus in (*data.train, *data.eval_sets):
        if corpus.source and corpus.target:
            yield from warnings_about_names(corpus.source, corpus.target, Sides.of(corpus, data))
    for corpus, part in zip(data.train, dataset.corpus.parts, strict=True):
        yield from part.warnings_about(corpus)
        if part.unknown_characters or part.unknown_pieces > _MANY_UNKNOWN * part.pieces:
            lost = f" It lacks these characters: {' '.join(part.unknown_characters)}" * bool(part.unknown_characters)
            yield (
                f"{part.unknown_pieces / part.pieces:.1%} of the pieces of {corpus} are unknown to the tokenizer, "
                "so the model cannot read or write that text. Use a tokenizer that suits it, or, with "
                f"`train.init_from`, set `data.extend_vocabulary: true` to add what is missing.{lost}"
            )
        if part.byte_pieces > _MANY_BYTES * part.pieces:
            yield (
                f"{part.byte_pieces / part.pieces:.1%} of the pieces of {corpus} are single bytes of characters that "
                "are unknown to the tokenizer. No text is lost, but sentences are longer and harder to learn."
            )
        if part.altered_targets:
            yield (
                f"The tokenizer alters {part.altered_targets:,} of the {part.pairs:,} target lines of {corpus}, so the "
                f"model cannot learn to write them exactly. {part.first_alteration}. "
                "The tokenizer that tfmp trains by default alters none."
            )
    if count := dataset.dropped.get("markers"):
        yield (
            f"{count:,} pair(s) are dropped for a marker, which stands in for a missing translation. See them with "
            "`tfmp prepare --rejects FILE`. If they are sound, set `data.filters.markers: false`."
        )
    unfiltered = {name: count for name, count in report["would_drop"].items() if name not in dataset.dropped}
    unfiltered.pop("eval_overlap", None)  # which has a warning of its own
    if sum(unfiltered.values()) > _MANY_DROPPED * dataset.pairs_read:
        yield (
            f"Of {dataset.pairs_read:,} pairs, these filters would drop: {_listed(unfiltered)}. Set `data.filters` "
            "to do that, and see the pairs with `tfmp prepare --rejects FILE`."
        )
    if dataset.dropped["empty"] + dataset.dropped["too_long"] > _MANY_DROPPED * dataset.pairs_read:
        yield f"Only {dataset.describe_counts()}. {dataset.remedy_for_drops()}"
    for found in report["misaligned"]:
        yield (
            f"The sides of {found['corpus']} look misaligned: {Misalignment(found['pair'], found['shift'])}. "
            "Compare them there, and look for a missing, extra or split line, or a wrong file or column."
        )


def _measure(
    dataset: Dataset, tokenizers: Tokenizers, eval_sets: Sequence[HeldOut], data: DataConfig
) -> dict[str, Any]:
    corpus = dataset.corpus
    source, target = corpus.source.lengths[dataset.kept], corpus.target.lengths[dataset.kept]
    sample = seeded(0).permutation(len(source))[:_PACKED_SAMPLE]
    rows = dataset.pack(dataset.kept[sample], seeded(0)).rows
    tokens = float(source[sample].sum() + target[sample].sum() - dataset.is_joined * len(sample))
    found = [find_misalignment(corpus.source.lengths[span], corpus.target.lengths[span]) for span in corpus.spans()]
    for each in eval_sets:
        encoded = tokenizers.source.encode([text for text, _ in each.pairs])
        references = tokenizers.target.encode([text for _, text in each.pairs])
        found.append(find_misalignment(*(Sentences.from_lists(side).lengths for side in (encoded, references))))
    return {
        "source_lengths": _lengths(source),
        "target_lengths": _lengths(target),
        "packing_fill": tokens / ((2 - dataset.is_joined) * rows * dataset.max_length),
        "eval_in_train": [_count_seen(each, dataset) for each in eval_sets],
        "would_drop": would_drop(corpus, data, held_out_texts(eval_sets)),
        "misaligned": [each and asdict(each) for each in found],  # one entry a corpus, and last the evaluation sets
    }


def describe_statistics(report: dict[str, Any]) -> str:
    lines = [
        f"Pairs:    {report['pairs_read']:,} read, {report['pairs_kept']:,} kept; dropped: {_listed(report['dropped'])}"
    ]
    if report["truncated"]:
        lines[0] += f"; truncated: {report['truncated']:,}"
    lines.append(f"Filters:  on its own, each would drop: {_listed(report['would_drop'])}")
    for side in ("source", "target"):
        lengths = report[f"{side}_lengths"]
        lines.append(
            f"{side.title()}:   {report[f'{side}_vocab_size']:,} pieces; tokens a sentence: "
            f"mean {lengths['mean']:.1f}, median {lengths['median']}, 99th percentile {lengths['p99']}, "
            f"longest {lengths['max']}"
        )
    lines.append(f"Packing:  {report['packing_fill']:.1%} of each batch is real tokens, and the rest is padding")
    lines.append(f"Unknown:  {report['unknown_rate']:.3%} of pieces")
    lines.append(f"Altered:  {report['altered_targets']:,} target lines do not come back exactly from the tokenizer")
    if report["eval_pairs"]:
        lines.append(
            f"Eval:     {report['eval_pairs']:,} pairs, {report['eval_in_train']:,} with a side seen in training"
        )
    return "\n".join(lines)


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts.items())


def _lengths(lengths: np.ndarray) -> dict[str, float]:
    median, p99 = np.percentile(lengths, [50, 99], method="nearest")
    return {"mean": float(lengths.mean()), "median": int(median), "p99": int(p99), "max": int(lengths.max())}


def _count_seen(held_out: HeldOut, dataset: Dataset) -> int:
    """On either side of a kept pair, since a corpus may be reversed."""
    trained = np.concatenate([side.hashes[dataset.kept] for side in (dataset.corpus.source, dataset.corpus.target)])
    texts = text_hashes(held_out_texts([held_out]))
    return int(np.isin(texts, trained[np.isin(trained, texts)]).reshape(-1, 2).any(axis=1).sum())
