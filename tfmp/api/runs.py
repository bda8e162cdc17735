"""Jobs on run directories: exporting and reporting."""

from collections.abc import Sequence
from pathlib import Path

from tfmp.api.configs import using_plugins
from tfmp.api.output_file import require_writable
from tfmp.checkpoints.trained import open_trained
from tfmp.engines import Runtime, open_engine
from tfmp.engines.opening import choose_backend
from tfmp.errors import InputError
from tfmp.export.folder import export as write_folder
from tfmp.export.fp16_range import require_fp16_range
from tfmp.files import write_atomically
from tfmp.logs import log


def export(
    model_dir: Path,
    output_format: str,
    output_dir: Path,
    *,
    checkpoint: str | None,
    raw_weights: bool,
    quantization: str,
    backend: str | None,
) -> None:
    if output_format != "ctranslate2" and quantization != "float32":
        raise InputError("--quantization applies to --format ctranslate2 only. Leave it out.")
    if output_format == "saved_model" and backend == "jax":
        raise InputError("TensorFlow writes a SavedModel, whichever backend trained the run. Leave out --backend.")
    backend = "tensorflow" if output_format == "saved_model" else backend
    with using_plugins(backend):
        trained = open_trained(model_dir, checkpoint, raw_weights, without_base=output_format == "peft")
    if trained.config.model.is_decoder_only and output_format not in ("huggingface", "peft"):
        raise InputError(
            f"A language model has no --format {output_format}. Use --format huggingface, which servers for language "
            "models and CTranslate2's converter read."
        )
    if output_format in ("keras", "saved_model"):
        open_engine(Runtime(choose_backend(backend)))
    if quantization == "float16":
        require_fp16_range(trained, open_engine(Runtime(choose_backend(backend))))
    write_folder(trained, output_format, output_dir, quantization)
    log.info(f"Exported {trained.description}")


def report(runs: Sequence[Path], output: Path) -> None:
    if output.suffix.lower() not in (".html", ".htm"):  # so a slip cannot overwrite a run's own file
        raise InputError(f"--output {output} is not an HTML file. Give a name that ends in .html.")
    require_writable(output)
    from tfmp.report.history import read_histories
    from tfmp.report.page import render  # Matplotlib takes a second to load

    write_atomically(output, render(read_histories(runs)))
