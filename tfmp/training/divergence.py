"""Says that a run diverged, and where its first non-finite value arose."""

from tfmp.config import Config
from tfmp.data.stream import Batch
from tfmp.errors import DivergedError
from tfmp.logs import waiting_for
from tfmp.training.step.program import TrainingStep
from tfmp.training.step.ranges import first_non_finite, ranges_on_rows

# In a row. fp16's are enough for a dynamic scale to fall from its largest value to its smallest.
MOST_SKIPS = {"fp16": 32, "fp8": 2}


def divergence(
    training_step: TrainingStep, config: Config, step: int, batch: Batch, loss_scale: float, saved: list[int]
) -> DivergedError:
    kept = f"The checkpoint of step {saved[-1]:,} is kept" if saved else "No checkpoint had been saved"
    what, remedy = f"the gradient of step {step:,} is not finite", "Lower"
    if training_step.engine.runtime.precision == "fp16":
        what = f"{MOST_SKIPS['fp16']} steps in a row overflowed, to step {step:,} at scale {loss_scale:g}"
        remedy = "Use --precision bf16 if the GPU has it; or lower"
    try:
        with waiting_for("the step to be run again, layer by layer"):
            origin = _origin(training_step, config, step, batch, loss_scale)
    except Exception as error:  # such as lack of memory, which must not hide the divergence
        origin = f"Where that began could not be found ({type(error).__name__}: {str(error).strip()[:200]})"
    return DivergedError(
        f"Training diverged: {what}. {origin}. {kept}. "
        f"{remedy} `optimizer.learning_rate`, or raise `optimizer.warmup_steps`."
    )


def _origin(training_step: TrainingStep, config: Config, step: int, batch: Batch, loss_scale: float) -> str:
    """A step that is not finite changes no weight, so its rows can be run again. Those of one machine are."""
    engine, program = training_step.engine, training_step.program
    token_weight = program.token_weight(step, batch.target_tokens)
    micro_batches = batch.rows.reshape(-1, *batch.rows.shape[2:])
    with engine.explaining_memory_errors(""):
        weights = training_step.trainer.group("weights")
        for rows in micro_batches:
            ranges = ranges_on_rows(engine, program.model, weights, rows, token_weight, config, loss_scale)
            if place := first_non_finite(ranges):
                return f"The first non-finite value arose in {place}"
    largest = max(ranges.layers, key=lambda layer: layer.largest_activation)
    return (
        "Run again on the newest weights with the reference kernels, every layer is finite, and the largest "
        f"activation is {largest.largest_activation:,.4g}, in {largest.name}"
    )
