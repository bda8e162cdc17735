"""Translating a file: lines as they arrive, or an XLIFF job whole."""

import io
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, cast

from tfmp.api.inference import ModelChoice
from tfmp.api.output_file import opened_output, refuse_writing_over, require_writable
from tfmp.api.target_prefixes import target_prefixes
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.trained import run_folder
from tfmp.data.input_formats import input_format
from tfmp.data.language_codes import Languages, is_same_language
from tfmp.data.readers.lines import line_groups
from tfmp.data.readers.opening import open_bytes
from tfmp.data.xliff import XliffJob
from tfmp.data.xliff_segment import Segment
from tfmp.errors import InputError
from tfmp.generate.loaded import LoadedModel, require_n_best
from tfmp.generate.review import Review
from tfmp.generate.translation import Problem, Translation, as_one_line
from tfmp.logs import format_duration, log

Flag = Callable[..., None]  # takes a line's number, its problems, and any other fields of their records


@dataclass(frozen=True)
class TranslateOptions:
    source: Path | None  # None is stdin
    output: Path | None  # None is stdout
    search: Mapping[str, Any]
    n_best: int = 1
    with_scores: bool = False
    target_prefix: Path | None = None
    input_format: str | None = None
    glossary: Path | None = None
    problems: Path | None = None


def translate_file(model: ModelChoice, options: TranslateOptions) -> None:
    source, name = options.source, str(options.source or "stdin")
    inputs = [*model.model_dirs, *filter(None, (options.glossary, options.target_prefix))]
    if options.problems and options.output and options.problems.resolve() == options.output.resolve():
        raise InputError(f"--problems and --output both name {options.output}. Choose another file for one.")
    with ExitStack() as files:
        stream = cast(io.BufferedReader, files.enter_context(open_bytes(source)) if source else sys.stdin.buffer)
        for path in [options.output, *filter(None, [options.problems])]:
            require_writable(path, inputs)
            refuse_writing_over(cast(IO[bytes], stream), path)
        loaded = None if source and source.is_file() else model.load()  # a pipe may keep its first line waiting
        if (options.input_format or input_format(name, stream.peek(4096))) == "xliff":
            job = _opened_job(stream.read(), name, options, model.model_dirs[0])
            with _reviewing(loaded := loaded or model.load(), options, "segment") as (review, flag):
                translations = _translate_segments(loaded, job.segments, options, review, flag)
                with opened_output(options.output) as write:
                    write(job.filled(translations))
                log.info(
                    f"Filled {len(job.segments):,} segment(s); {job.left:,} were translated already or are not to be"
                )
            return
        prefixes = files.enter_context(target_prefixes(options.target_prefix, source, options.output))
        loaded = loaded or model.load()
        settings = loaded.search_settings(options.search)
        require_n_best(options.n_best, settings)
        review, flag = files.enter_context(_reviewing(loaded, options, "line"))
        review.glossary = loaded.glossary_for(options.glossary, settings)
        write, done = files.enter_context(opened_output(options.output)), 0
        for lines in line_groups(stream, name):
            numbers = range(done + 1, done + 1 + len(lines))
            results = loaded.translate(lines, settings, review, numbers, prefixes.take(len(lines)), options.n_best)
            write("".join(as_one_line("\t".join(_fields(found, options))) + "\n" for found in results))
            for number, found in zip(numbers, results, strict=True):
                flag(number, found[0].problems)
            done += len(lines)
            del results  # or they would stay in memory while the next lines are translated
        prefixes.require_end()


def _fields(hypotheses: list[Translation], options: TranslateOptions) -> Iterator[str]:
    """Always `n_best` translations, so that every line has the same columns."""
    has_columns = options.n_best > 1 or options.with_scores
    for rank in range(options.n_best):
        hypothesis = hypotheses[min(rank, len(hypotheses) - 1)]
        if options.with_scores:
            yield f"{hypothesis.score:.4f}"
        yield hypothesis.text.replace("\t", " ") if has_columns else hypothesis.text


@contextmanager
def _reviewing(loaded: LoadedModel, options: TranslateOptions, unit: str) -> Iterator[tuple[Review, Flag]]:
    """Sums up once the job is done."""
    review, decoder = Review(), loaded.decoder
    with ExitStack() as files:
        write = files.enter_context(opened_output(options.problems)) if options.problems else None

        def flag(line: int, problems: Sequence[Problem], **fields: str) -> None:
            review.count(line, problems)
            if write and problems:
                every = [asdict(problem) for problem in problems]
                first = {"line": line, "kind": problems[0].kind, "detail": "; ".join(each.detail for each in problems)}
                write(json.dumps(first | fields | {"problems": every}, ensure_ascii=False) + "\n")

        yield review, flag
    log.info(
        f"Translated {review.lines:,} {unit}(s) in {format_duration(loaded.seconds)}, of which the first batch of "
        f"each of {len(decoder.shapes)} shape(s), compiling, took {format_duration(decoder.first_run_seconds)}"
    )
    listed = f"{options.problems} lists them" if options.problems else "--problems FILE lists them"
    if review.flagged:
        log.warning(f"{review.summary(unit)}. {listed}.")


def _opened_job(content: bytes, name: str, options: TranslateOptions, run: Path) -> XliffJob:
    unfit = {
        "--n_best": options.n_best > 1,
        "--with_scores": options.with_scores,
        "--target_prefix": options.target_prefix,
    }
    unfit["--noprotect_codes"] = options.search.get("protect_codes") is False
    if flag := next((flag for flag, is_given in unfit.items() if is_given), None):
        raise InputError(f"{flag} is for lines of text, and {name} is XLIFF. Leave it out.")
    asked: Languages = options.search.get("source_language"), options.search.get("target_language")
    job = XliffJob(content, name, asked[1] or RunDirectory.existing(run_folder(run)).read_config().languages[1])
    for segment in job.segments:
        for side, given, stated in zip(("source", "target"), asked, segment.languages, strict=True):
            if given and stated and not is_same_language(given, stated):
                raise InputError(
                    f"{name}:{segment.line}: the {side}'s language is {stated}, and --{side}_language is {given}. "
                    "Leave that out, or correct the file."
                )
    return job


def _translate_segments(
    loaded: LoadedModel, segments: Sequence[Segment], options: TranslateOptions, review: Review, flag: Flag
) -> dict[Segment, str]:
    by_languages, best = defaultdict(list), dict[Segment, Translation]()
    for segment in segments:
        by_languages[segment.languages].append(segment)
    for (source, target), members in by_languages.items():
        stated = {"source_language": source, "target_language": target}
        settings = loaded.search_settings(stated | dict(options.search) | {"protect_codes": True})
        review.glossary = loaded.glossary_for(options.glossary, settings)
        found = loaded.translate([each.text for each in members], settings, review, [each.line for each in members])
        best |= {segment: hypotheses[0] for segment, hypotheses in zip(members, found, strict=True)}
    for segment in segments:
        flag(segment.line, best[segment].problems, unit=segment.unit)
    return {segment: translation.text for segment, translation in best.items()}
