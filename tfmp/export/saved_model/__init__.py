"""Writes a SavedModel that takes text and gives text, with the tokenizer and the search inside."""

import importlib
from pathlib import Path

from tfmp.checkpoints.trained import Trained
from tfmp.errors import InputError

_VERSION = "1"  # TensorFlow Serving looks for numbered folders


def export_saved_model(trained: Trained, folder: Path) -> None:
    """The TensorFlow engine must be open."""
    if trained.config.decoding.is_sampling:
        raise InputError(
            "A SavedModel searches, and this run samples. Remove the `decoding.sampling_` keys from its config.yml."
        )
    if trained.tokenizers.target.pipeline:
        raise InputError(
            "A SavedModel holds its tokenizer, and TensorFlow cannot run this model's tokenizer.json. "
            "Serve it with --format ctranslate2 or --format huggingface."
        )
    import tensorflow as tf

    try:
        importlib.import_module("tensorflow_text")
    except (ImportError, tf.errors.NotFoundError) as error:  # the second, where it was built for another TensorFlow
        release = ".".join(tf.__version__.split(".")[:2])
        raise InputError(
            "A SavedModel needs tensorflow-text, in the same release as TensorFlow. "
            f"Install it with `pip install 'tensorflow-text=={release}.*'`."
        ) from error
    from tfmp.export.saved_model.translator import ServedTranslator

    served = ServedTranslator(trained)
    signatures = {"serving_default": served.translate, "with_details": served.translate_with_details}
    try:
        tf.saved_model.save(
            served, str(folder / _VERSION), signatures, tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        )
    except tf.errors.OpError as error:  # which is how TensorFlow reports a full disk
        raise OSError(error.message) from error
