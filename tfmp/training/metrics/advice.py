"""Names what is slowing a run, from one `train` event."""

from collections.abc import Iterator, Mapping
from typing import Any

from tfmp.training.task import Remedies

_INPUT_BOUND = 0.05
_COMMUNICATION_BOUND = 0.15
_ERRATIC_GAP = 0.35  # between mean and lowest utilisation
_LOW_UTILIZATION = 0.5
_MANY_SKIPPED = 0.1
_FINDING_THE_SCALE = 15  # skips that a dynamic scale may need at the start
_NO_GAIN = 1.05


def symptoms(
    event: Mapping[str, Any], device: str, keys: Remedies, sums_in_16_bits: bool = False
) -> Iterator[tuple[str, str]]:
    """Pairs of a symptom's name and a message with its remedy."""
    is_input_bound = (event["input_wait"] or 0) > _INPUT_BOUND
    if is_input_bound:
        yield (
            "input",
            f"Input is the limit: the device waited for data {event['input_wait']:.0%} of the time. "
            f"{keys.slow_input}, and leave this job a free CPU core.",
        )
    if (event["communication_wait"] or 0) > _COMMUNICATION_BOUND:
        remedies = [] if sums_in_16_bits else ["set `train.reduce_in_16_bits: true`, which halves the traffic"]
        remedies.append(f"raise {keys.update_key}, as gradients are summed once an update")
        if device == "gpu":
            remedies.append("look for a slow GPU, and for a slow link (`nvidia-smi topo -m`, NCCL_DEBUG=INFO)")
        yield (
            "communication",
            f"{event['communication_wait']:.0%} of each step goes to waiting for the gradients' sum over the replicas. "
            f"To shorten that, {'; or '.join(remedies)}.",
        )
    for gpu in event["gpus"] or ():
        if gpu["other_processes"]:
            yield (
                "shared",
                f"GPU {gpu['index']} is shared with {gpu['other_processes']} other process(es), which slows this "
                "run and skews its figures. Pick a free GPU with CUDA_VISIBLE_DEVICES.",
            )
        mean, lowest = gpu["utilization"], gpu["utilization_min"]
        is_explained = is_input_bound or gpu["other_processes"]
        if lowest is not None and not is_explained and (mean - lowest > _ERRATIC_GAP or mean < _LOW_UTILIZATION):
            yield (
                "utilization",
                f"GPU {gpu['index']}'s utilisation is erratic or low (mean {mean:.0%}, lowest {lowest:.0%}), and "
                f"input is not the cause: the host is slow to launch steps. Raise {keys.batch_key} or "
                "`train.log_every`, and leave this job a free CPU core.",
            )
    settling = _FINDING_THE_SCALE if event["step"] == event["steps"] else 1
    if event["skipped_steps"] - settling > _MANY_SKIPPED * event["steps"]:
        yield (
            "skipped",
            f"{event['skipped_steps']} of the last {event['steps']} steps overflowed and were skipped. Use "
            f"--precision bf16 if the GPU has it, or lower {keys.learning_rate} or a static "
            "`optimizer.loss_scale`.",
        )
    speedup = event["speedup_vs_fp32"]
    if speedup is not None and speedup < _NO_GAIN and not is_input_bound:
        remedy = (
            "A CPU only emulates this precision; use fp32 here."
            if device == "cpu"
            else f"Raise {keys.batch_key}, and run `{keys.check_command}` to see where the time goes."
        )
        verdict = "slower than" if speedup < 1 else "no faster than"
        yield "no_gain", f"This run is {verdict} fp32 ({speedup:.2f}x). {remedy}"
