"""Flags that several commands share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfmp.errors import InputError
from tfmp.precisions import PRECISIONS

if TYPE_CHECKING:
    from tfmp.config import Config
    from tfmp.tasks.keras_model.user_code import UserCode

_CONFIG_FLAGS = ("model_dir", "seed", "precision", "tf32", "backend", "device", "num_gpus")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _count_or_all(text: str) -> int | str:
    if text.lower() == "all":
        return "all"
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is neither `all` nor a whole number above 0")
    return int(text)


class Once(argparse.Action):
    """For a file to read: a second would silently take the place of the first."""

    def __call__(self, parser: argparse.ArgumentParser, options: Any, value: Any, flag: str | None = None) -> None:
        if getattr(options, self.dest) not in (None, value):
            remedy = f"For an ensemble, write {flag} A B" if self.nargs else "Run the command once for each file"
            parser.error(f"{flag} is given twice. {remedy}")
        setattr(options, self.dest, value)


def add_config_flags(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--config",
        nargs="+",
        action="extend",
        required=required,
        metavar="FILE",
        help="YAML files or names of presets; later ones override earlier ones",
    )
    add_set_flag(parser, "train.max_steps=100")
    parser.add_argument("--model_dir", metavar="DIR", help="the run directory")
    parser.add_argument(
        "--seed", type=int, metavar="N", help="the random seed for initial weights, data order and dropout"
    )


def add_set_flag(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help=f"override a key, as in {example}"
    )


def add_device_flags(parser: argparse.ArgumentParser, replicas: bool = True) -> None:
    parser.add_argument(
        "--backend",
        choices=("tensorflow", "jax"),
        help="the framework; default: TFMP_BACKEND, else KERAS_BACKEND, else TensorFlow if it is installed",
    )
    parser.add_argument(
        "--device", choices=("auto", "gpu", "cpu"), help="auto takes a GPU if there is one; cpu emulates fp16 and bf16"
    )
    if replicas:
        parser.add_argument(
            "--num_gpus",
            type=_count_or_all,
            metavar="N",
            help="how many of this machine's GPUs to use, or all (default 1)",
        )


def add_precision_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=list(PRECISIONS), help="fp32, the default, is true fp32 with TF32 off")
    parser.add_argument("--mixed_precision", action="store_true", help="use bf16, or fp16 on a GPU that lacks bf16")
    parser.add_argument("--tf32", action="store_const", const=True, help="let fp32 matmuls use TF32")
    parser.add_argument(
        "--notf32", dest="tf32", action="store_const", const=False, help="do not let fp32 matmuls use TF32"
    )


def add_checkpoint_flags(parser: argparse.ArgumentParser, ensembles: bool = False) -> None:
    kind: dict[str, Any] = {"help": "the run directory"}
    if ensembles:
        kind = {
            "nargs": "+",
            "action": Once,
            "help": "the run directory; several that share a tokenizer make an ensemble",
        }
    parser.add_argument("--model_dir", type=Path, required=True, metavar="DIR", **kind)
    parser.add_argument(
        "--checkpoint",
        metavar="WHICH",
        help="latest, best, average, a step or a folder; default: a current average, else the best, else the latest",
    )
    parser.add_argument(
        "--raw_weights",
        action="store_true",
        help="use the weights themselves, even if the run keeps a moving average of them",
    )


def add_own_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="FILE.py:FUNCTION",
        help="your own Keras model: the function returns it compiled, and a tuple of what train_on_batch takes",
    )


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def given_flags(options: argparse.Namespace, names: tuple[str, ...] = _CONFIG_FLAGS) -> dict[str, Any]:
    stated = [getattr(options, "precision", None)]
    stated += [entry.partition("=")[2] for entry in getattr(options, "set", []) if entry.startswith("precision=")]
    if getattr(options, "mixed_precision", False) and {"fp32", "tf32"} & set(stated):
        raise InputError("--mixed_precision conflicts with --precision fp32 and tf32. Pass one or the other.")
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def config_from(options: argparse.Namespace, is_translation: bool = True) -> "Config":
    from tfmp.api.configs import read_config

    return read_config(options.config, options.set, given_flags(options), is_translation)


def model_function_from(options: argparse.Namespace) -> "UserCode | None":
    from tfmp.tasks.keras_model.user_code import UserCode

    if options.model and options.config:
        raise InputError("--model and --config each name a model. Pass one of them.")
    return UserCode.in_file(options.model) if options.model else None
