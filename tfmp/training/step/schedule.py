"""The learning rate of each step, counted from 1."""

import math

from tfmp.config import OptimizerConfig


def learning_rate(optimizer: OptimizerConfig, max_steps: int, step: int) -> float:
    peak, warmup = optimizer.learning_rate, optimizer.warmup_steps
    if step < warmup:
        return peak * step / warmup
    if optimizer.decay == "inverse_sqrt":
        return peak * math.sqrt(max(warmup, 1) / step)
    if optimizer.decay == "cosine":
        return peak * (1 + math.cos(math.pi * min(1, (step - warmup) / (max_steps + 1 - warmup)))) / 2
    return peak
