"""Writes the run directory of a model that was trained elsewhere."""

from collections.abc import Mapping
from pathlib import Path

from tfmp.checkpoints.manifest import Manifest, Origin, Progress, architecture_of
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import Blocks, write_blocks, write_checkpoint
from tfmp.config import Config
from tfmp.data.tokenizer import Tokenizers
from tfmp.files import filling_directory


def write_imported_run(
    output_dir: Path,
    config: Config,
    tokenizers: Tokenizers,
    weights: Mapping[str, Blocks],
    step: int = 0,
    origin: Origin | None = None,
) -> None:
    with filling_directory(output_dir.resolve()) as partial:
        run = RunDirectory(partial)
        run.write_setup(config, tokenizers)
        if weights:
            manifest = Manifest(
                architecture=architecture_of(config.model),
                tokenizer=tokenizers.digest,
                progress=Progress(step=step),
                imported_from=origin,
            )
            write_checkpoint(run.step_folder(step), manifest, {"weights": weights}, write_blocks)
