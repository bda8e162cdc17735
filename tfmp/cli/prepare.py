"""Download, tokenise and cache the corpus ahead of training, and report on it."""

import argparse
import json
from pathlib import Path

from tfmp.cli.options import add_config_flags, add_json_flag, config_from, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    add_json_flag(parser)
    parser.add_argument(
        "--rejects", type=Path, metavar="FILE", help="write each dropped pair and its reason, as JSON Lines"
    )
    parser.add_argument("--show", type=positive, metavar="N", help="only print the first N pairs, as they are read")


def run(options: argparse.Namespace) -> None:
    config = config_from(options)
    from tfmp.api.prepare import first_pairs, prepare
    from tfmp.data.statistics import describe_statistics

    if options.show:
        for source, target in first_pairs(config, options.show):
            print(json.dumps({"source": source, "target": target}, ensure_ascii=False))
    else:
        report = prepare(config, options.rejects, options.config)
        print(json.dumps(report, indent=1) if options.json else describe_statistics(report))
