from dataclasses import dataclass

from tfmp.errors import InputError


@dataclass(frozen=True)
class Translation:
    text: str
    log_probability: float  # in nats, end token included
    score: float  # what hypotheses are ranked by: the log-probability after the length penalty


def not_finite(place: str, precision: str) -> InputError:
    remedy = (
        "Its values outgrow fp16, so use --precision bf16 or fp32."
        if precision == "fp16"
        else "Use another checkpoint."
    )
    return InputError(f"The model's output for {place} is not finite in {precision}. {remedy}")
