"""Write a model for CTranslate2 or Keras, with its tokenizer."""

import argparse
from pathlib import Path

from tfmp.cli.options import add_checkpoint_flags
from tfmp.errors import InputError
from tfmp.logs import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_flags(parser)
    parser.add_argument("--format", choices=("ctranslate2", "keras"), required=True)
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--quantization", choices=("float32", "float16", "int8"), default="float32", help="CTranslate2 only"
    )
    parser.add_argument("--backend", choices=("tensorflow", "jax"), help="the export is the same with either")


def run(options: argparse.Namespace) -> None:
    if options.format == "keras" and options.quantization != "float32":
        raise InputError("--quantization applies to --format ctranslate2 only. Leave it out.")

    from tfmp.checkpoints.trained import open_trained
    from tfmp.engines import Runtime, open_engine
    from tfmp.engines.opening import choose_backend

    trained = open_trained(options.model_dir, options.checkpoint, options.raw_weights)
    open_engine(Runtime(choose_backend(options.backend)))
    from tfmp.export.folder import export  # imports Keras, so after the engine

    export(trained, options.format, options.output_dir, options.quantization)
    log.info(f"Exported {trained.description}")
    print(options.output_dir)
