"""The few lines that open and close a run, stating what is really in force."""

from collections.abc import Iterator, Mapping
from typing import Any

import tfmp
from tfmp.checkpoints.manifest import Progress
from tfmp.config import Config
from tfmp.engines.choosing import visible_capabilities
from tfmp.engines.facts import FrameworkFacts
from tfmp.engines.runtime import Runtime
from tfmp.hardware.nvml import GpuQuery
from tfmp.hardware.peaks import accelerated_precisions
from tfmp.logs import format_duration, format_gib, log
from tfmp.training.plan import Plan
from tfmp.training.step import TrainingStep


def describe_step(step: TrainingStep, gpu_query: GpuQuery, mixed_reason: str) -> Iterator[str]:
    engine, task, config = step.engine, step.task, step.task.config
    facts, runtime = engine.describe(), engine.runtime
    versions = ", ".join(f"{name} {version}" for name, version in facts.versions.items())
    yield f"Backend:   {versions}; XLA {'on' if runtime.trains_with_xla else 'off'}"
    yield f"Kernels:   {task.kernel_choice}"
    yield f"Device:    {_describe_devices(runtime, facts, config)}"
    visible = len(visible_capabilities(gpu_query)) if runtime.device == "gpu" else 0
    if visible > runtime.replicas:
        yield f"Idle:      {visible - runtime.replicas} of the {visible} visible GPUs; --num_gpus all uses them"
    if runtime.all_replicas > 1 or config.train.reduce_in_16_bits:
        yield f"Replicas:  {_describe_replicas(step)}"
    policy = task.policy
    precision = f"{runtime.precision}: Keras policy {policy.name}, {policy.variable_dtype} weights"
    if runtime.precision == "fp16":
        setting = config.optimizer.loss_scale
        precision += f", {setting} loss scaling" if isinstance(setting, str) else f", static loss scale {setting:g}"
    if runtime.precision == "fp8":
        layers = "dense and output layers" if config.train.fp8_output_layer else "dense layers"
        precision += f", {layers} in e4m3 and e5m2; a first step measures their scales and is skipped"
    if mixed_reason:
        precision += f"; chosen because {mixed_reason}"
    yield f"Precision: {precision}"
    is_sum_rounded = step.program.sum_dtype != "float32" and runtime.all_replicas > 1
    yield f"TF32:      {describe_tf32(runtime, engine.tf32_is_on(), facts, is_sum_rounded)}"
    yield from task.describe()


def start_fields(step: TrainingStep, gpu_query: GpuQuery) -> dict[str, Any]:
    runtime, facts = step.engine.runtime, step.engine.describe()
    return {
        "tfmp": tfmp.__version__,
        "backend": runtime.backend,
        "device": runtime.device,
        "precision": runtime.precision,
        "tf32": step.engine.tf32_is_on(),
        "xla": runtime.trains_with_xla,
        "kernels": str(step.task.kernel_choice),
        "versions": facts.versions,
        "gpu_names": [gpu.name for gpu in facts.gpus],
        "driver": gpu_query.driver,
    } | step.task.start_fields()


def describe_end(step: TrainingStep, plan: Plan, progress: Progress, seconds_apart: Mapping[str, float]) -> None:
    selection, metric = progress.selection, plan.config.train.eval_metric
    before = next(iter(selection.at_start.values()), {}).get(metric)
    if plan.evaluates and before is not None and selection.best_score is not None:
        best = -selection.best_score if metric == "loss" else selection.best_score
        if best > before if metric == "loss" else best < before:
            log.warning(
                f"No checkpoint is as good as the model was before training: the best {metric} is {best:.2f}, "
                f"against {before:.2f} at step 0. Try a lower {step.task.remedies().learning_rate}."
            )
    times = {"training": progress.training_seconds, **seconds_apart}
    spent = ", ".join(f"{activity} {format_duration(seconds)}" for activity, seconds in times.items())
    memory = f"; peak memory {format_gib(peak)}" if (peak := step.engine.peak_memory()) else ""
    log.info(f"Finished at step {progress.step:,}: {plan.reason_to_stop(progress)}. Time: {spent}{memory}")


def describe_tf32(runtime: Runtime, is_on: bool, facts: FrameworkFacts, is_sum_rounded: bool) -> str:
    if not is_on:
        return "off" + (", so this is true fp32" if runtime.precision == "fp32" and not is_sum_rounded else "")
    if runtime.device == "cpu":
        return "on, with no effect on a CPU"
    if any(gpu.capability and "tf32" not in accelerated_precisions(gpu.capability) for gpu in facts.gpus):
        return "on, with no effect: this GPU has no TF32"
    if runtime.precision == "tf32":
        return "on: every matmul rounds its inputs to 10 bits of mantissa"
    return "on, with no effect in this mode: no matmul is left in fp32"


def _describe_replicas(step: TrainingStep) -> str:
    runtime, dtype = step.engine.runtime, step.program.sum_dtype
    if runtime.all_replicas == 1:
        return "1, so `train.reduce_in_16_bits` has no effect"
    text = f"{runtime.replicas}" + (f" on each of {len(runtime.peers.addresses)} workers" if runtime.peers else "")
    text += f"; gradients summed in {dtype}"
    if dtype == "float32":
        is_asked = step.task.config.train.reduce_in_16_bits
        return text + (", as TensorFlow sums bfloat16 on GPUs only with XLA" if is_asked else "")
    return text + ("; the loss and fp8's ranges" if runtime.precision == "fp8" else "; the loss") + " summed in float32"


def _describe_devices(runtime: Runtime, facts: FrameworkFacts, config: Config) -> str:
    if runtime.device == "cpu":
        text = "CPU" if runtime.replicas == 1 else f"CPU, as {runtime.replicas} logical devices"
        if config.device == "auto":
            return f"{text}, because there is no usable GPU"
        return text + (f"; {runtime.precision} is emulated" if runtime.precision != "fp32" else "")
    names = [gpu.name for gpu in facts.gpus]
    return ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
