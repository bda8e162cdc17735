"""The mean of a run's last checkpoints."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tfmp.checkpoints.run_directory import WEIGHT_GROUPS, RunDirectory
from tfmp.checkpoints.store import (
    Arrays,
    Checkpoint,
    DamagedCheckpointError,
    read_checkpoint,
    read_manifest,
    write_checkpoint,
)
from tfmp.errors import InputError
from tfmp.files import file_lock
from tfmp.logs import log

Wins = Callable[[Checkpoint], bool]  # whether an average that is not written yet is to be the default


def refresh_average(run: RunDirectory, last: int, wins: Wins) -> None:
    """Averages up to `last` checkpoints, unless the average has the newest and as many as it can and should."""
    saved = run.steps_to_average()
    if not last or not saved:
        return
    with suppress(DamagedCheckpointError):  # which an absent one counts as
        averaged = run.steps_in_current_average(read_manifest(run.step_folder(saved[-1])).progress)
        if min(last, len(saved)) <= len(averaged) <= last:  # it may hold checkpoints that have been deleted since
            return
    steps = average_checkpoints(run, min(last, len(saved)), wins)
    log.info(f"Averaged {len(steps)} checkpoint(s), steps {steps[0]:,} to {steps[-1]:,}")


def average_checkpoints(run: RunDirectory, last: int, wins: Wins) -> list[int]:
    """Writes `checkpoints/average`, leaves the others as they are, and returns the steps averaged."""
    while True:
        preferred = run.steps_to_average()
        steps = (preferred if len(preferred) >= last else run.steps())[-last:]
        if len(steps) < last:
            raise InputError(f"{run.path} has {len(steps)} checkpoint(s), not {last}. Lower --last.")
        try:
            _write_average(run, steps, wins)
            return steps
        except InputError:
            if all(run.step_folder(step).exists() for step in steps):  # else a run in progress has pruned one
                raise


def _write_average(run: RunDirectory, steps: list[int], wins: Wins) -> None:
    totals: dict[str, Arrays] = {}
    is_base_shared = len({read_manifest(run.step_folder(step)).base for step in steps}) == 1
    for index, step in enumerate(steps):
        checkpoint = read_checkpoint(run.step_folder(step), WEIGHT_GROUPS)
        frozen = {} if is_base_shared else checkpoint.base()  # `train.freeze` has changed on the way
        # A moving average is kept only if every checkpoint has one.
        totals = {
            group: {
                name: array.astype(np.float64) + (totals[group][name] if index else 0)
                for name, array in (frozen | arrays).items()
            }
            for group, arrays in checkpoint.state.items()
            if not index or group in totals
        }
    means = {
        group: {name: (total / len(steps)).astype(np.float32) for name, total in arrays.items()}
        for group, arrays in totals.items()
    }
    manifest = checkpoint.manifest.model_copy(
        update={"averaged_steps": steps} | ({} if is_base_shared else {"base": None})
    )
    manifest.is_default = wins(Checkpoint(run.average_folder, manifest, means))
    with file_lock(run.checkpoints / ".average.lock"):
        write_checkpoint(run.average_folder, manifest, means)
