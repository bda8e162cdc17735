"""The value ranges of tfmp's own model in each precision, on the weights that its run would start from."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from tfmp.data.stream import BatchShape, Cursor, RowStream
from tfmp.diagnostics.benchmarks.measuring import engine_for
from tfmp.diagnostics.benchmarks.memory import predicted_peak, weight_count
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.engines.facts import ValueRanges
from tfmp.errors import OutOfMemoryError
from tfmp.layers.weights import initial_weights
from tfmp.processes.background import in_background
from tfmp.processes.gpu_lock import MemoryShare
from tfmp.processes.side_by_side import SideBySide
from tfmp.tasks.seq2seq.base_model import weights_to_start_from

_TOKENS = 2048  # a side; the gradient is still weighted as one whole update's


def ranges_of_workload(workload: Workload, precisions: Sequence[str], processes: SideBySide) -> dict[str, ValueRanges]:
    shape = workload.shape
    sample = BatchShape(1, 1, min(shape.rows, max(1, _TOKENS // shape.width)), shape.width)
    plain = workload.with_precision("fp32")
    plain = replace(plain, shape=sample, runtime=replace(plain.runtime, replicas=1))
    # Every weight is in float32 here and has a gradient, even where the run freezes it.
    whole = 2 * 4 * weight_count(plain.config.model, plain.vocabulary)
    if whole > (processes.largest_pool or whole):
        raise OutOfMemoryError("The model and its gradient do not fit in fp32.")
    memory = 2 * max(whole, predicted_peak(plain))
    share = sample.total_rows / shape.total_rows
    measure = functools.partial(processes.run, "the layers' ranges", memory, _measure, plain, share)
    # Each precision is a program to compile. Beside a GPU they compile side by side, and on a CPU they could not.
    groups = [[each] for each in precisions] if plain.runtime.device == "gpu" else [precisions]
    futures = [in_background(functools.partial(measure, group)) for group in groups]
    return {precision: ranges for future in futures for precision, ranges in future.result().items()}


def _measure(
    workload: Workload, share: float, precisions: Sequence[str], memory_share: MemoryShare
) -> dict[str, ValueRanges]:
    with engine_for(workload, memory_share) as engine, memory_share.compiling():
        from tfmp.models.model import build_model
        from tfmp.tasks.seq2seq.task import ranges_on_rows

        config = workload.config
        batch = next(RowStream(workload.dataset(), config.seed, Cursor()).batches(workload.shape))
        models = {precision: build_model(config.model, workload.vocabulary, precision) for precision in precisions}
        specs = models[precisions[0]].weight_specs()
        weights = weights_to_start_from(config, workload.vocabulary, specs) or initial_weights(specs, config.seed)
        scale = None if isinstance(config.optimizer.loss_scale, str) else config.optimizer.loss_scale
        rows, token_weight = batch.rows[0, 0], share / batch.target_tokens
        return {
            precision: ranges_on_rows(engine, model, weights, rows, token_weight, config, scale)
            for precision, model in models.items()
        }
