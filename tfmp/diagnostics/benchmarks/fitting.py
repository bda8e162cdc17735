"""Says whether a step fits a GPU before anything is loaded or compiled, and what would make it fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tfmp.config.schema import LoraConfig
from tfmp.diagnostics.benchmarks.memory import predicted_peak, state_bytes
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.diagnostics.checks.check_step import MEMORY_MARGIN
from tfmp.diagnostics.checks.verdict import Check
from tfmp.logs import format_gib
from tfmp.precisions import PRECISIONS

_SURELY_OVER = 1.2  # nearer than this, a prediction is left for the step itself to confirm
_ENOUGH_TOKENS = 1024  # a smaller batch leaves much of a GPU idle


def check_fit(workload: Workload, room: int | None) -> Check:
    """`room` is what one GPU has free, or None on a CPU."""
    if room and workload.config.train.batch_tokens == "auto":
        workload = _largest_within(workload, room) or workload.sizes()[-1]
    peak = predicted_peak(workload)
    detail = (
        f"predicted to take {format_gib(peak)}{f' of {format_gib(room)}' if room else ' of a GPU'} at "
        f"{workload.shape.batch_tokens:,} tokens, {format_gib(state_bytes(workload))} of it for "
        "the weights and the optimizer"
    )
    if room is None:
        return Check("fit", "skipped", detail)
    if peak <= room:
        return Check("fit", "pass", detail)
    return Check("fit", "fail" if peak > _SURELY_OVER * room else "warn", detail, _remedy(workload, room))


def _remedy(workload: Workload, room: int) -> str:
    fitting = [(changes, size) for changes, each in _savings(workload) if (size := _largest_within(each, room))]
    if not fitting:
        return "Not even LoRA on one row at a time fits. Lower `data.max_length`, or take a larger GPU."
    enough = min(_ENOUGH_TOKENS, workload.shape.batch_tokens)
    changes, size = next((each for each in fitting if each[1].shape.batch_tokens >= enough), fitting[-1])
    if size.shape != workload.shape and workload.config.train.batch_tokens != "auto":
        batch, update = size.shape.batch_tokens, workload.shape.total_tokens
        changes = [*changes, f"`train.batch_tokens: {batch}` and `train.effective_batch_tokens: {update}`"]
    return f"It would take {format_gib(predicted_peak(size))} with {', and '.join(changes)}."


def _savings(workload: Workload) -> Iterator[tuple[list[str], Workload]]:
    """What to change, and the outcome. Those that change the trained model least come first."""

    def changed(workload: Workload, **keys: Any) -> Workload:
        config = workload.config
        return replace(workload, config=config.model_copy(update={"train": config.train.model_copy(update=keys)}))

    changes: list[str] = []
    yield changes, workload
    if not PRECISIONS[workload.runtime.precision].is_mixed:
        yield (changes := ["--mixed_precision"]), (workload := workload.with_precision("bf16"))
    if workload.shape.replicas > 1 and not workload.config.train.shard_optimizer:
        changes, workload = [*changes, "`train.shard_optimizer: true`"], changed(workload, shard_optimizer=True)
        yield changes, workload
    if not workload.config.train.recompute:
        yield [*changes, "`train.recompute: true`"], changed(workload, recompute=True)
    if not workload.config.train.lora:
        yield (changes := [*changes, "LoRA, as in lora.yml"]), (workload := changed(workload, lora=LoraConfig()))
        if not workload.config.train.recompute:
            yield [*changes, "`train.recompute: true`"], changed(workload, recompute=True)


def _largest_within(workload: Workload, room: int) -> Workload | None:
    return next((size for size in workload.sizes() if predicted_peak(size) <= MEMORY_MARGIN * room), None)
