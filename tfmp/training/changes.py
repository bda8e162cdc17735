"""What a config changes in a run that exists, and which changes could not take effect."""

from typing import Any

from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.config import Config
from tfmp.data.tokenizer import FILE_NAMES
from tfmp.errors import InputError
from tfmp.logs import log

# They say where a run trains, what it keeps or when it stops, so a finished run is as right under one value as another.
_OPERATIONAL = {
    *("backend", "device", "num_gpus", "xla", "train.report_to", "train.shard_optimizer"),
    *(f"train.{key}" for key in ("log_every", "save_every", "keep_checkpoints", "average_last", "monitor_gpus")),
    *(f"train.{key}" for key in ("max_steps", "max_epochs", "kernels", "recompute", "step_timeout", "worker_timeout")),
}
# These are compared by what they hold, since a run and its files may be moved.
_PATHS = {"model_dir", "train.init_from", "data.train", "data.glossary", *(f"data.{key}" for key in FILE_NAMES)}


def flatten(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _changes(earlier: Config, config: Config) -> dict[str, str]:
    before, now = (flatten(each.model_dump(mode="json")) for each in (earlier, config))
    changed = (key for key in now if key not in _PATHS and before.get(key) != now[key])
    return {key: f"{before.get(key)} -> {now[key]}" for key in changed}


def describe_changes(run: RunDirectory, config: Config) -> str:
    if (earlier := run.earlier_config()) is None:
        return "; its stored config is missing or unreadable, so changes are not listed"
    if earlier.optimizer.name != config.optimizer.name:
        log.warning("`optimizer.name` has changed. The matrices' moments start from zero.")
    changes = [f"{key} {change}" for key, change in _changes(earlier, config).items()]
    return f"; changed: {', '.join(changes)}" if changes else ""


def refuse_another_base_model(run: RunDirectory, config: Config) -> None:
    """A run that has a checkpoint goes on from that. A base model that has moved keeps its name."""
    earlier, given = run.earlier_config(), config.train.init_from
    if earlier is None or given is None:
        return
    stored = earlier.train.init_from
    if stored is None or not (stored.resolve() == given.resolve() if stored.exists() else stored.name == given.name):
        raise InputError(
            f"`train.init_from` is {given}, and the run in {run.path} began from {stored or 'other weights'}. "
            "Choose a new `model_dir` to start from that; or remove the key to go on with this run."
        )


def refuse_changes_to_finished(run: RunDirectory, config: Config, reason: str) -> None:
    if (earlier := run.earlier_config()) is None:
        return
    # A default that has changed since, or a key that did not exist then, is not the user's doing.
    stored, stated = (flatten(each.model_dump(mode="json", exclude_unset=True)) for each in (earlier, config))
    defaults = flatten(Config(model=type(config.model).model_construct()).model_dump(mode="json"))
    ignored = [
        f"`{key}` ({change})"
        for key, change in _changes(earlier, config).items()
        if key not in _OPERATIONAL
        and not key.startswith("data.")
        and (key in stored or defaults.get(key) is None)  # which is never stored
        and (key in stated or not key.startswith("decoding."))
    ]
    if ignored:
        raise InputError(
            f"{run.path} has finished, with {reason}, so a change to {', '.join(ignored)} would have no effect. "
            "Choose a new `model_dir` to train with it from the start, or raise that limit to train on."
        )
