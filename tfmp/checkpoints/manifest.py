"""What a checkpoint says about itself, in its `checkpoint.json`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from tfmp.config.families import stored_model
from tfmp.config.model import DEFAULT_FAMILY, ModelConfig
from tfmp.data.stream import Cursor

FORMAT = 2
MANIFEST_NAME = "checkpoint.json"
KERAS_TASK = "keras"

Settings = TypeVar("Settings", bound=BaseModel)


class Selection(BaseModel):
    """The best checkpoint so far, and the state of early stopping."""

    judged_by: str | None = None  # a digest of the metric and the evaluation text
    best_step: int | None = None
    best_score: float | None = None  # higher is better, so a loss is negated
    score_to_beat: float | None = None
    evaluations_without_gain: int = 0
    is_outdated: bool = False  # training has gone on without evaluation
    at_start: dict[str, dict[str, float]] = {}  # each set's scores at step 0, by the digest of its text


class Progress(BaseModel):
    step: int = 0
    cursor: Cursor = Cursor()
    skipped_in_a_row: int = 0
    training_seconds: float = 0.0
    selection: Selection = Selection()
    is_evaluation_due: bool = False  # a signal came before this step's evaluation had ended
    stopped_by: str | None = None  # a Keras callback


class Origin(BaseModel):
    name: str  # on the hub, or a folder's path
    revision: str | None = None


class Manifest(BaseModel):
    format: int = FORMAT
    task: str = "seq2seq"  # or `KERAS_TASK`, which has no architecture or tokenizer here
    architecture: dict[str, Any]
    tokenizer: str  # a digest
    data: str | None = None  # a digest of what the cursor points into; None before any training
    corpora: str | None = None  # a digest of the files and the settings that `data` was made from
    defaults: dict[str, Any] = {}  # by dotted key, those that this run keeps in place of the config's own
    seed: int | None = None
    precision: str | None = None
    progress: Progress = Progress()
    is_scheduled: bool = True  # by `train.save_every` or the run's end, and not by a best score or a signal
    averaged_steps: list[int] = []
    is_default: bool = True  # of an average: translating takes it, rather than the best or the newest
    base: str | None = None  # the SHA-256, and so the name, of the run's file that has the frozen weights
    lora: dict[str, Any] | None = None  # the settings that decide the adapters
    imported_from: Origin | None = None  # the model of `transformers` that these weights are, but for any adapters
    files: dict[str, str] = {}  # a group of tensors to its file's SHA-256


def with_defaults(section: Settings, defaults: Mapping[str, Any]) -> Settings:
    """A key that the config states keeps its value."""
    for key, value in defaults.items():
        name, _, inner = key.partition(".")
        if inner:
            section = section.model_copy(update={name: with_defaults(getattr(section, name), {inner: value})})
        elif name not in section.model_fields_set:
            section = section.model_copy(update={name: value})
    return section


def architecture_of(model: ModelConfig) -> dict[str, Any]:
    return model.model_dump(mode="json", exclude=model.dropout_keys())


def architecture_changes(manifest: Manifest, model: ModelConfig) -> list[str]:
    if (stored_type := manifest.architecture.get("type", DEFAULT_FAMILY)) != model.type:
        return [f"`model.type` is {model.type} here and {stored_type} there"]
    stored = architecture_of(stored_model(manifest.architecture))
    return [
        f"`model.{key}` is {value} here and {stored[key]} there"
        for key, value in architecture_of(model).items()
        if value != stored[key]
    ]
