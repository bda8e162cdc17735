"""Turn an OpenNMT-tf run, with its weights if it has any, into a run directory."""

import argparse
import shlex
from pathlib import Path

from tfmp.cli.options import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        metavar="FILE",
        help="the YAML files that you gave to onmt-main",
    )
    parser.add_argument(
        "--model_type",
        required=True,
        metavar="NAME",
        help="OpenNMT-tf's model type, such as TransformerBig; use Transformer for a custom model",
    )
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--auto_config",
        action="store_true",
        help="apply OpenNMT-tf's automatic settings, even if a file turns them off",
    )
    parser.add_argument(
        "--model", type=Path, metavar="FILE", help="a custom model's Python file; default: the one in model_dir"
    )
    parser.add_argument(
        "--num_heads", type=positive, metavar="N", help="the number of attention heads, if no Python file states it"
    )
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument(
        "--checkpoint_path", type=Path, metavar="PATH", help="a checkpoint or its folder; default: the newest"
    )
    weights.add_argument("--noweights", action="store_true", help="import the settings and vocabularies alone")


def run(options: argparse.Namespace) -> None:
    from tfmp.api.import_opennmt import Request, import_opennmt

    imported = import_opennmt(
        Request(
            options.config,
            options.model_type,
            options.output_dir,
            definition=options.model,
            heads=options.num_heads,
            checkpoint_path=options.checkpoint_path,
            with_weights=not options.noweights,
            force_auto_config=options.auto_config,
        )
    )
    for title, notes in (("Not carried over:", imported.left_behind), ("Carried over, but:", imported.changed)):
        if notes:
            print(title, *notes, sep="\n  ")
    config_file, checkpoint = options.output_dir / "config.yml", imported.checkpoint
    train = f"tfmp train --config {shlex.quote(str(config_file))}"
    if checkpoint is None:
        print(f"Wrote {config_file}, and no weights.\n  {train}")
        return
    if checkpoint.step >= imported.config.train.max_steps:
        train += f" --set train.max_steps=N  # N above {checkpoint.step}"
    print(f"Wrote {config_file}, and the weights of {checkpoint.prefix} at step {checkpoint.step:,}.")
    print(f"  tfmp translate --model_dir {shlex.quote(str(options.output_dir))}\n  {train}")
