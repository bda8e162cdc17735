"""OpenNMT-tf's optimizer and learning-rate schedule."""

from tfmp.importers.opennmt.config import TheirConfig
from tfmp.importers.opennmt.draft import Draft

_OPTIONS = "params.optimizer_params"
_DECAY = "params.decay_params"
_RATE = "params.learning_rate"
_OUR_SCHEDULE = "config.yml has tfmp's default rate and schedule; review `optimizer` before you train."


def carry_optimizer(opennmt: TheirConfig, draft: Draft) -> None:
    name = opennmt.text("params.optimizer")
    if name not in ("Adam", "LazyAdam", "AdamW"):
        opennmt.leave("params.optimizer", f"it is {name or 'not set'}, and tfmp has Adam only. {_OUR_SCHEDULE}")
        _leave_all(opennmt, f"it belongs to {name}.", _OPTIONS, _RATE, "params.decay_type", _DECAY)
        return
    if name == "LazyAdam":
        opennmt.change("params.optimizer", "LazyAdam becomes Adam, which also updates embeddings that a batch lacks.")
    draft.copy("optimizer.beta1", f"{_OPTIONS}.beta_1", 0.9)
    draft.copy("optimizer.beta2", f"{_OPTIONS}.beta_2", 0.999)
    draft.copy("optimizer.epsilon", f"{_OPTIONS}.epsilon", 1e-7)
    draft.copy("optimizer.clip_norm", f"{_OPTIONS}.global_clipnorm", 0)
    _carry_schedule(opennmt, draft)


def _carry_schedule(opennmt: TheirConfig, draft: Draft) -> None:
    def needed(key: str, first_argument: bool = False) -> float:
        """The rate fills a schedule's first argument, unless `decay_params` does."""
        if first_argument and opennmt.value(key) is None:
            key = _RATE
        elif first_argument and opennmt.value(_RATE) is not None:
            opennmt.leave(_RATE, f"`{key}` overrides it, as it did in OpenNMT-tf.")
        if not (value := opennmt.number(key)):
            raise opennmt.refusal(key, f"is needed for {kind or 'a constant rate'}. Set it above 0")
        return value

    kind = opennmt.text("params.decay_type")
    decay, warmup_key = "inverse_sqrt", f"{_DECAY}.warmup_steps"
    if kind is None:
        decay, warmup, peak = "constant", 0.0, needed(_RATE)
        _leave_all(opennmt, "there is no `decay_type`, so the rate is constant.", _DECAY)
    elif kind == "NoamDecay":
        warmup = needed(warmup_key)
        peak = needed(f"{_DECAY}.scale", True) / (needed(f"{_DECAY}.model_dim") * warmup) ** 0.5
    elif kind == "InvSqrtDecay":
        warmup, peak = needed(warmup_key), needed(f"{_DECAY}.learning_rate", True)
    elif kind == "RsqrtDecay":
        warmup = needed(warmup_key)
        peak = needed(f"{_DECAY}.scale", True) / warmup**0.5
        opennmt.change("params.decay_type", "the rate rises during warm-up, where RsqrtDecay held it at its peak.")
    elif kind == "CosineAnnealing":
        decay, warmup, peak = "cosine", opennmt.number(warmup_key) or 0, needed(f"{_DECAY}.eta_max", True)
        opennmt.change("params.decay_type", "the cosine starts after warm-up, and reaches 0 at `train.max_steps`.")
    else:
        opennmt.leave("params.decay_type", f"tfmp has no {kind}. {_OUR_SCHEDULE}")
        _leave_all(opennmt, f"it belongs to {kind}.", _RATE, _DECAY)
        return
    draft.set("optimizer.decay", decay)
    draft.set("optimizer.learning_rate", peak, _RATE)
    draft.set("optimizer.warmup_steps", warmup, warmup_key)


def _leave_all(opennmt: TheirConfig, reason: str, *keys: str) -> None:
    for key in opennmt.unread():
        if key in keys or key.rpartition(".")[0] in keys:
            opennmt.leave(key, reason)
