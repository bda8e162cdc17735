"""Getting a corpus ready ahead of training."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tfmp.api.output_file import opened_output, require_writable
from tfmp.config import Config
from tfmp.config.presets import find_config
from tfmp.data.filters import KEPT, REASONS
from tfmp.data.identity import is_file_of
from tfmp.data.readers import read_pairs
from tfmp.data.readers.warnings import collecting_warnings
from tfmp.data.tokenizer import given_tokenizer_paths
from tfmp.errors import InputError
from tfmp.logs import log
from tfmp.tasks.seq2seq.inputs import (
    TrainingData,
    prepare_training_data,
    read_eval_sets,
    require_training_data,
    with_run_defaults,
)
from tfmp.tasks.seq2seq.tokenizer_choice import choose_tokenizers


def prepare(config: Config, rejects: Path | None = None, config_files: Sequence[str] = ()) -> dict[str, Any]:
    """Downloads, tokenises and caches the corpus, and returns the report on it."""
    require_training_data(config)
    config = with_run_defaults(config)
    runs = filter(None, (config.model_dir, config.train.init_from))
    tokenizer_files = given_tokenizer_paths(config.data).values()
    require_writable(rejects, [*(find_config(name)[0] for name in config_files), *tokenizer_files, *runs])
    for corpus in (*config.data.train, *config.data.eval_sets):
        if rejects and is_file_of(corpus, rejects):
            raise InputError(f"--rejects {rejects} is a file of {corpus}, and would overwrite it. Choose another.")
    eval_sets = read_eval_sets(config) if config.data.eval else []
    tokenizers = choose_tokenizers(config)
    log.info(f"Tokenizer: {tokenizers.describe()}")
    data = prepare_training_data(config, tokenizers, eval_sets)
    if rejects:
        with opened_output(rejects) as write, collecting_warnings():
            lines = (json.dumps(entry, ensure_ascii=False) + "\n" for entry in _rejected(config, data))
            while stretch := "".join(itertools.islice(lines, 1000)):
                write(stretch)
    return data.report


def _rejected(config: Config, data: TrainingData) -> Iterator[dict[str, Any]]:
    for corpus, span in zip(config.data.train, data.dataset.corpus.spans(), strict=True):
        reasons = data.dataset.reasons[span].tobytes()
        if set(reasons) != {KEPT}:
            pairs = read_pairs(corpus, config.data)
            for number, (reason, (source, target)) in enumerate(zip(reasons, pairs, strict=True), 1):
                if reason != KEPT:
                    yield {
                        "reason": REASONS[reason],
                        "corpus": str(corpus),
                        "pair": number,
                        "source": source,
                        "target": target,
                    }


def first_pairs(config: Config, count: int) -> Iterator[tuple[str, str]]:
    require_training_data(config)
    pairs = itertools.islice((pair for corpus in config.data.train for pair in read_pairs(corpus, config.data)), count)
    if (first := next(pairs, None)) is None:
        raise InputError(f"There are no pairs in {', '.join(map(str, config.data.train))}. Check `data.train`.")
    return itertools.chain([first], pairs)
