"""Writes a trained model, with its tokenizer, to a folder of its own."""

from pathlib import Path

from tfmp.checkpoints.trained import Trained
from tfmp.data.pipeline import PIPELINE_FILE
from tfmp.export.ctranslate2 import export_ctranslate2
from tfmp.export.huggingface import export_huggingface
from tfmp.export.peft import export_peft
from tfmp.export.saved_model import export_saved_model
from tfmp.files import filling_directory

KERAS_FILE = "model.keras"


def export(trained: Trained, output_format: str, folder: Path, quantization: str = "float32") -> None:
    with filling_directory(folder.resolve()) as partial:
        if output_format == "huggingface":
            export_huggingface(trained, partial)
        elif output_format == "peft":
            export_peft(trained, partial)
        elif output_format == "saved_model":
            export_saved_model(trained, partial)
        elif output_format == "ctranslate2":
            export_ctranslate2(trained, partial, quantization)
        else:
            _export_keras(trained, partial / KERAS_FILE)
        if output_format in ("ctranslate2", "keras"):  # the others hold the tokenizer in their own way
            trained.tokenizers.save(partial)
            if trained.tokenizers.target.pipeline:
                (partial / PIPELINE_FILE).write_bytes(trained.tokenizers.target.pipeline_with_ids())


def _export_keras(trained: Trained, path: Path) -> None:
    from tfmp.models.model import TranslationModel  # which needs an open engine

    vocabulary = trained.tokenizers.vocabulary
    model = TranslationModel(trained.config.model, vocabulary.source_size, vocabulary.target_size, vocabulary.start_id)
    for weight in model.weights:
        weight.assign(trained.weights[weight.name])
    model.save(path)
