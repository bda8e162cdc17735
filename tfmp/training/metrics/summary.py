"""The few lines that open a run, stating what is really in force."""

import math
from collections.abc import Iterator

from tfmp.config import Config
from tfmp.data.tokenizer import padded_vocabulary
from tfmp.engines.choosing import visible_capabilities
from tfmp.engines.facts import FrameworkFacts
from tfmp.engines.runtime import Runtime
from tfmp.hardware.nvml import GpuQuery
from tfmp.hardware.peaks import accelerated_precisions
from tfmp.training.step.program import TrainingStep


def describe_step(step: TrainingStep, gpu_query: GpuQuery, mixed_reason: str) -> Iterator[str]:
    engine, model, config = step.engine, step.program.model, step.program.config
    facts, runtime = engine.describe(), engine.runtime
    versions = ", ".join(f"{name} {version}" for name, version in facts.versions.items())
    yield f"Engine:    {versions}; XLA {'on' if runtime.trains_with_xla else 'off'}"
    yield f"Kernels:   {step.kernel_choice}"
    yield f"Device:    {_describe_devices(runtime, facts, config)}"
    visible = len(visible_capabilities(gpu_query)) if runtime.device == "gpu" else 0
    if visible > runtime.replicas:
        yield f"Idle:      {visible - runtime.replicas} of the {visible} visible GPUs; --num_gpus all uses them"
    if runtime.all_replicas > 1 or config.train.reduce_in_16_bits:
        yield f"Replicas:  {_describe_replicas(step)}"
    policy = model.dtype_policy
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
    is_sum_rounded = config.train.reduce_in_16_bits and runtime.all_replicas > 1
    yield f"TF32:      {describe_tf32(runtime, engine.tf32_is_on(), facts, is_sum_rounded)}"
    settings, vocab_size = config.model, model.target_vocab_size
    padding = f" (padded to {padded:,})" if (padded := padded_vocabulary(vocab_size)) != vocab_size else ""
    yield (
        f"Model:     {settings.type}, {settings.encoder_layers}+{settings.decoder_layers} layers of "
        f"{settings.hidden_size}, {sum(map(math.prod, model.weight_shapes().values())):,} weights, "
        f"{vocab_size:,} target tokens{padding}"
    )
    if weight := config.train.rdrop_weight:
        yield f"R-Drop:    weight {weight:g}; each batch runs twice, and tokens/s and MFU count it once"
    if frozen := step.program.frozen:
        count = sum(math.prod(shape) for name, shape in model.weight_shapes().items() if name in frozen)
        yield f"Frozen:    {count:,} of those weights, in {', '.join(config.train.freeze)}"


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
        return text
    return text + ("; the loss and fp8's ranges" if runtime.precision == "fp8" else "; the loss") + " summed in float32"


def _describe_devices(runtime: Runtime, facts: FrameworkFacts, config: Config) -> str:
    if runtime.device == "cpu":
        text = "CPU" if runtime.replicas == 1 else f"CPU, as {runtime.replicas} logical devices"
        if config.device == "auto":
            return f"{text}, because there is no usable GPU"
        return text + (f"; {runtime.precision} is emulated" if runtime.precision != "fp32" else "")
    names = [gpu.name for gpu in facts.gpus]
    return ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
