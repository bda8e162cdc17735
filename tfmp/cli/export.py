"""Write a model for CTranslate2, Hugging Face's transformers, Keras or TensorFlow Serving, or an adapter for PEFT."""

import argparse
from pathlib import Path

from tfmp.cli.options import add_checkpoint_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_flags(parser)
    parser.add_argument(
        "--format", choices=("ctranslate2", "huggingface", "keras", "peft", "saved_model"), required=True
    )
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--quantization",
        choices=("float32", "float16", "bfloat16", "int8"),
        default="float32",
        help="the type of the stored weights, for CTranslate2 only",
    )
    parser.add_argument(
        "--backend",
        choices=("tensorflow", "jax"),
        help="the backend that writes --format keras or tries float16; the files are the same with either",
    )


def run(options: argparse.Namespace) -> None:
    from tfmp.api.runs import export

    export(
        options.model_dir,
        options.format,
        options.output_dir,
        checkpoint=options.checkpoint,
        raw_weights=options.raw_weights,
        quantization=options.quantization,
        backend=options.backend,
    )
    print(options.output_dir)
