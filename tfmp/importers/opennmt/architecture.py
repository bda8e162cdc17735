"""Settles our `model` section from the model's type, its definition and its checkpoint."""

from pathlib import Path

from tfmp.errors import InputError
from tfmp.importers.opennmt.catalog import Keys, find_model_type
from tfmp.importers.opennmt.config import Note
from tfmp.importers.opennmt.description import Description, read_description
from tfmp.logs import log


def settle_architecture(
    model_type: str, definition: Path | None, stored: Keys, heads: int | None, notes: list[Note]
) -> Keys:
    """`stored` is what a checkpoint's shapes show. They never show the heads, so those are never guessed."""
    stated = find_model_type(model_type)
    description = read_description(definition) if definition else Description()
    if description.catalog_name and find_model_type(description.catalog_name) != stated:
        raise InputError(
            f"{definition} says that this model is a {description.catalog_name}, not a {model_type}. "
            f"Pass --model_type {description.catalog_name}."
        )
    if description.has_auto_config:
        notes.append(Note("auto_config()", str(definition), f"tfmp runs no Python; the defaults are {model_type}'s."))
    known = stored | ({"heads": heads} if heads else {})
    for key, place in description.unreadable.items():
        if key == "heads" and not heads:
            raise InputError(f"{place} is not a plain number. Pass it as --num_heads.")
        if key not in known:
            raise InputError(
                f"{place} is not a plain value, or is one that tfmp lacks. "
                "If docs/opennmt.md lists it, give --model a copy that spells it out."
            )
    model = stated.model | description.model | known
    is_resized = any(model[key] != stated.model[key] for key in stored if key != "tie_embeddings")
    if is_resized and "heads" not in description.model | known:
        raise InputError(
            f"The checkpoint is not a {model_type}: {_differences(model, stated.model)}. It does not store the "
            "number of heads. Correct --model_type, give --model the model's Python file, or pass --num_heads."
        )
    if differences := _differences(model, stated.model):
        log.info(f"The model differs from {model_type}: {differences}")
    return model


def _differences(model: Keys, stated: Keys) -> str:
    return ", ".join(f"{key} {model[key]}" for key, value in stated.items() if value not in (model[key], "auto"))
