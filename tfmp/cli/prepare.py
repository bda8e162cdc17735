"""Download, tokenise and cache the corpus ahead of training, and report on it."""

import argparse
import itertools
import json

from tfmp.cli.options import add_config_flags, add_json_flag, config_from, positive
from tfmp.errors import InputError
from tfmp.logs import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    add_json_flag(parser)
    parser.add_argument("--show", type=positive, metavar="N", help="only print the first N pairs, as they are read")


def run(options: argparse.Namespace) -> None:
    config = config_from(options)

    from tfmp.data.readers import read_pairs
    from tfmp.data.survey import describe_survey
    from tfmp.training.inputs import choose_tokenizers, prepare_training_data, read_eval_pairs, require_training_data

    require_training_data(config)
    if options.show:
        pairs = (pair for corpus in config.data.train for pair in read_pairs(corpus, config.data))
        shown = 0
        for source, target in itertools.islice(pairs, options.show):
            print(json.dumps({"source": source, "target": target}, ensure_ascii=False))
            shown += 1
        if not shown:
            raise InputError(f"There are no pairs in {', '.join(map(str, config.data.train))}. Check `data.train`.")
        return
    eval_pairs = read_eval_pairs(config) if config.data.eval else None
    tokenizers = choose_tokenizers(config)
    log.info(f"Tokenizer: {tokenizers.describe()}")
    report = prepare_training_data(config, tokenizers, eval_pairs).report
    print(json.dumps(report, indent=1) if options.json else describe_survey(report))
