"""Says which precision to use, from a benchmark's results."""

import math
from collections.abc import Callable, Sequence

from tfmp.diagnostics.benchmarks.precisions import Result
from tfmp.diagnostics.checks.verdict import CheckReport
from tfmp.precisions import PRECISIONS

_WORTH_IT = 1.05
_LOSS_TOLERANCE = 0.02
_POOR_SCALING = 0.8
_MOSTLY_BUSY = 0.8


def recommend(results: Sequence[Result], learning_rate: float) -> str:
    most = max(result.num_gpus for result in results)
    best, sentences = _choose([result for result in results if result.num_gpus == most], "--precision {}".format)
    if best and most > 1 and best.scaling_efficiency is not None:
        sentences.append(_scaling_advice(best, learning_rate))
    return " ".join([*sentences, *_warnings(results)])


def recommend_for_own_model(results: Sequence[Result], fp16_overflow: str | None, checks: CheckReport) -> str:
    underflows = any(check.name == "fp16 underflow" and check.status == "warn" for check in checks.checks)
    harm = fp16_overflow or ("its gradients underflow" if underflows else None)
    unsafe = [result for result in results if result.precision == "fp16" and harm]
    best, sentences = _choose([result for result in results if result not in unsafe], _keras_setting)
    if best and best.gpu_busy is not None and best.gpu_busy < _MOSTLY_BUSY:
        sentences.append(
            f"The GPU is then busy only {best.gpu_busy:.0%} of the time, so the host is the limit. "
            "Try a larger batch, and give it as tensors, which are not copied in each step."
        )
    return " ".join([*(f"Avoid fp16: {harm}." for _ in unsafe), *sentences, *_warnings(results)])


def _keras_setting(precision: str) -> str:
    if PRECISIONS[precision].is_mixed:
        return f"{precision}, which is Keras's policy {PRECISIONS[precision].policy}"
    return {"tf32": "tf32, which is float32 as the frameworks run it by default"}.get(precision, precision)


def _choose(arms: Sequence[Result], setting: Callable[[str], str]) -> tuple[Result | None, list[str]]:
    sound = [
        arm for arm in arms if arm.loss is not None and abs(arm.loss_vs_fp32 or 0) <= _LOSS_TOLERANCE * abs(arm.loss)
    ]
    sentences = [f"Avoid {arm.precision}: its loss departs from fp32's." for arm in arms if arm not in sound]
    if not sound:
        return None, sentences
    best = max(sound, key=lambda arm: arm.tokens_per_s)
    bf16 = next((arm for arm in sound if arm.precision == "bf16"), None)
    if best.precision == "fp16" and bf16 and best.tokens_per_s < _WORTH_IT * bf16.tokens_per_s:
        best = bf16  # as fast, and needs no loss scaling
    if best.speedup_vs_fp32 is None:
        sentences.append(f"Use {setting(best.precision)}. Add fp32 to --precisions to see its speed-up.")
    elif best.speedup_vs_fp32 >= _WORTH_IT:
        sentences.append(f"Use {setting(best.precision)}: {best.speedup_vs_fp32:.2f} times as fast as true fp32.")
    else:
        sentences.append(f"Use {setting('fp32')}: nothing timed here is clearly faster.")
    return best, sentences


def _warnings(results: Sequence[Result]) -> list[str]:
    if all(result.card_was_free for result in results):
        return []
    return ["Another process may have been using the GPU, so these figures may be low."]


def _scaling_advice(result: Result, learning_rate: float) -> str:
    count, efficiency = result.num_gpus, result.scaling_efficiency or 0
    text = f"{count} replicas give {efficiency * count:.2f} times the tokens/s of one."
    if efficiency < _POOR_SCALING:
        text += (
            f" The all-reduce alone takes {result.all_reduce_share or 0:.0%} of a step; it runs once an update, so a "
            "larger `train.effective_batch_tokens` shrinks its share."
        )
    return (
        f"{text} The global batch is then {result.global_batch_tokens:,} tokens, {count} times one replica's, so "
        f"steps/s does not rise: either fix `train.effective_batch_tokens`, or take 1/{count} of the steps and try "
        f"`optimizer.learning_rate` near {learning_rate * math.sqrt(count):.2g} (the square-root rule for Adam)."
    )
