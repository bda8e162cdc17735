"""Evaluating a model on a test set, alone or against another."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tfmp.api.inference import ModelChoice, PairFiles
from tfmp.api.output_file import opened_output, require_writable
from tfmp.checkpoints.store import MANIFEST_NAME
from tfmp.config import Corpus
from tfmp.data.identity import is_file_of
from tfmp.data.readers.records import DROPPED
from tfmp.errors import InputError
from tfmp.generate.evaluation import EvaluationSet
from tfmp.generate.loaded import LoadedModel
from tfmp.generate.metrics import TextMetrics
from tfmp.generate.review import Review
from tfmp.generate.translation import as_one_line, not_finite
from tfmp.logs import log
from tfmp.tasks.seq2seq.inputs import read_references


@dataclass(frozen=True)
class EvaluateOptions:
    search: Mapping[str, Any]
    most_tokens: int | None = None
    output: Path | None = None  # for the translations
    compare_to: Sequence[Path] = ()  # another run, or an ensemble of runs
    compare_precision: str | None = None
    glossary: Path | None = None


def evaluate_files(model: ModelChoice, files: PairFiles, options: EvaluateOptions) -> dict[str, Any]:
    corpora, data = files.corpora(model.model_dirs[0])
    require_writable(options.output, [*model.model_dirs, *options.compare_to, *filter(None, [options.glossary])])
    for corpus in corpora:
        if options.output and is_file_of(corpus, options.output):
            raise InputError(
                f"--output {options.output} is a file of {corpus}, and would overwrite it. Choose another."
            )
    records, *others = (read_references(corpus, data) for corpus in corpora)
    pairs = [pair for pair in records if pair is not DROPPED]
    others = [[pair for pair, first in zip(each, records, strict=False) if first is not DROPPED] for each in others]
    if not pairs:
        raise InputError(f"There are no pairs in {corpora[0]}. Give at least one.")
    # The files can differ in their blank last lines alone.
    references = [[*(target for _, target in each), *[""] * len(pairs)][: len(pairs)] for each in (pairs, *others)]
    if (language := files.languages[1] or corpora[0].direction(data)[1]) is None:
        log.warning("The run states no target language to choose BLEU's tokeniser by. --target_language sets it.")
    metrics, baseline = TextMetrics(language, references[0]), _baseline(model, options)

    def evaluate(choice: ModelChoice) -> tuple[dict[str, Any], list[str]]:
        loaded = choice.load()
        # For any other model, --target_language only picks BLEU's tokeniser.
        asked = files.languages_of(corpora[0], data, loaded) if loaded.takes_languages else (files.languages[0], None)
        search = {"source_prefix": corpora[0].source_prefix, **options.search}
        search["source_language"], search["target_language"] = asked
        return _evaluate(loaded, corpora[0], pairs, references, metrics, replace(options, search=search))

    with ExitStack() as stack:
        write = stack.enter_context(opened_output(options.output)) if options.output else None
        results, translations = evaluate(model)
        if write:  # with an empty line for a dropped row, so that the lines stay in step with the corpus
            remaining = iter(translations)
            write("".join(f"{'' if record is DROPPED else as_one_line(next(remaining))}\n" for record in records))
    if baseline:
        their_results, theirs = evaluate(baseline)
        names = {"model_dir": list(map(str, baseline.model_dirs)), "precision": baseline.runtime().precision}
        results |= {
            "compared_to": names | their_results,
            "comparison": metrics.compare(translations, theirs, references),
        }
    return results


def _baseline(model: ModelChoice, options: EvaluateOptions) -> ModelChoice | None:
    """What is not said of it is as for the model. A mistake in it is refused before any work."""
    if not (options.compare_to or options.compare_precision):
        return None
    baseline = replace(model, model_dirs=options.compare_to or model.model_dirs)
    if options.compare_to and model.checkpoint and (Path(model.checkpoint) / MANIFEST_NAME).exists():
        baseline = replace(baseline, checkpoint=None)  # or that folder's weights would be compared with themselves
    if options.compare_precision:
        settings = {key: value for key, value in model.settings.items() if key != "tf32"}
        baseline = replace(
            baseline, mixed_precision=False, settings=settings | {"precision": options.compare_precision}
        )
    baseline.runtime()
    baseline.members()
    return baseline


def _evaluate(
    loaded: LoadedModel,
    corpus: Corpus,
    pairs: list[tuple[str, str]],
    references: list[list[str]],
    metrics: TextMetrics,
    options: EvaluateOptions,
) -> tuple[dict[str, Any], list[str]]:
    loaded.require_scorable(pairs, str(corpus), options.most_tokens)
    settings = loaded.search_settings(options.search)
    settings = settings.model_copy(update={"target_language": settings.target_language or metrics.language})
    sources, review = [source for source, _ in pairs], Review(loaded.glossary_for(options.glossary, settings))
    loaded.tags.require_choice(sources, settings.source_prefix or "")
    evaluation = EvaluationSet(pairs, loaded.reader, settings, metrics, references[1:])
    if not math.isfinite((results := evaluation.loss(loaded.weights, loaded.scorer))["loss"]):
        raise not_finite(f"the references of {corpus}", loaded.engine.runtime.precision)
    best = [hypotheses[0] for hypotheses in loaded.translate(sources, settings, review)]
    for line, translation in enumerate(best, 1):
        review.count(line, translation.problems)
    translations = [translation.text for translation in best]
    return results | evaluation.measure(translations) | review.rates(), translations
