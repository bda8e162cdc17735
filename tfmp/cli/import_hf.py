"""Turn a translation model or a language model from Hugging Face into a run directory."""

import argparse
import shlex
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        required=True,
        metavar="NAME_OR_FOLDER",
        help="a name on the hub, such as google-t5/t5-small, or a folder",
    )
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--source_prefix",
        metavar="TEXT",
        help="text that the run will put before every source, such as 'translate English to German: '",
    )
    parser.add_argument(
        "--prompt",
        metavar="TEXT",
        help="for a language model, such as 'Translate into {target_language}:\\n{source}'; \\n is a line break",
    )
    for side in ("source", "target"):
        parser.add_argument(f"--{side}_language", metavar="CODE", help=f"the run's default {side} language")
    parser.add_argument("--revision", metavar="NAME", help="a branch, tag or commit on the hub; default: main")


def run(options: argparse.Namespace) -> None:
    from tfmp.api.import_hf import import_hf

    languages = options.source_language, options.target_language
    import_hf(options.model, options.output_dir, options.source_prefix, options.revision, languages, options.prompt)
    folder = shlex.quote(str(options.output_dir))
    print(f"Wrote {options.output_dir}. To translate with it, and to fine-tune it on the corpus that mine.yml names:")
    print(f"  tfmp translate --model_dir {folder}")
    print(f"  tfmp train --config finetune.yml mine.yml --set train.init_from={folder}")
