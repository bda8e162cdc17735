"""OpenNMT-tf's settings for batches, checkpoints, evaluation and search."""

from tfmp.importers.opennmt.config import TheirConfig
from tfmp.importers.opennmt.draft import Draft

_METRICS = {"loss": "loss", "perplexity": "loss", "bleu": "bleu", "chrf": "chrf"}
_STOPPING = "eval.early_stopping"


def carry_training(opennmt: TheirConfig, draft: Draft) -> None:
    _carry_batch(opennmt, draft)
    steps = opennmt.value("train.max_step")
    if steps is None or str(steps).startswith("-"):
        opennmt.change("train.max_step", "tfmp needs a last step, so `train.max_steps` has its default.")
    else:
        draft.copy("train.max_steps", "train.max_step")
    draft.set("train.max_epochs", 1 if opennmt.switch("train.single_pass") else None)
    draft.copy("train.label_smoothing", "params.label_smoothing", 0)
    draft.copy("train.log_every", "train.save_summary_steps", 100)
    draft.copy("train.save_every", "train.save_checkpoints_steps", 5000)
    draft.copy("optimizer.ema_decay", "train.moving_average_decay")
    draft.copy("train.average_last", "train.average_last_checkpoints")
    kept = max(opennmt.number("train.keep_checkpoint_max") or 8, opennmt.number("train.average_last_checkpoints") or 0)
    draft.set("train.keep_checkpoints", kept, "train.keep_checkpoint_max")
    for key in ("dropout", "attention_dropout", "ffn_dropout"):
        draft.copy(f"model.{key}", "params.dropout")
    _carry_evaluation(opennmt, draft)
    _carry_search(opennmt, draft)


def _carry_batch(opennmt: TheirConfig, draft: Draft) -> None:
    size, effective = opennmt.number("train.batch_size"), opennmt.number("train.effective_batch_size")
    kind = opennmt.text("train.batch_type") or "examples"
    if kind not in ("tokens", "examples"):
        raise opennmt.refusal("train.batch_type", f"is {kind}. Make it tokens or examples")
    if kind == "examples":
        for key in ("train.batch_type", "train.batch_size", "train.effective_batch_size"):
            if opennmt.value(key) is not None:
                opennmt.leave(key, "tfmp counts tokens, not sentences. `train.batch_tokens` has its default.")
    elif size or effective:
        draft.set("train.batch_tokens", size or "auto", "train.batch_size")
        draft.set("train.effective_batch_tokens", effective or None, "train.effective_batch_size")
    else:
        opennmt.leave("train.batch_size", "tfmp tunes the batch only within `train.effective_batch_tokens`.")


def _carry_evaluation(opennmt: TheirConfig, draft: Draft) -> None:
    draft.copy("train.eval_every", "eval.steps", 5000)
    scored = []
    for key in ("eval.scorers", "eval.external_evaluators"):
        names = [str(name).lower() for name in opennmt.entries(key)]
        scored += [name for name in names if name in _METRICS]
        if others := [name for name in names if name not in _METRICS]:
            opennmt.leave(key, f"tfmp has BLEU and chrF, and not {', '.join(others)}.")
    stopping = (opennmt.text(f"{_STOPPING}.metric") or "loss").lower() if opennmt.keys_under(_STOPPING) else None
    best = (opennmt.text("eval.export_on_best") or "").lower()
    metric = next((_METRICS[name] for name in (stopping, best, *scored) if name in _METRICS), "loss")
    draft.set("train.eval_metric", metric)
    if best:
        opennmt.leave("eval.export_on_best", f"tfmp keeps the best checkpoint by {metric}; `tfmp export` exports it.")
    if scored and metric == "loss":
        opennmt.leave("eval.scorers", "with `train.eval_metric: loss`, evaluation does not translate.")
    if stopping in _METRICS:
        draft.copy("train.early_stopping.patience", f"{_STOPPING}.steps")
        if stopping == "perplexity" and opennmt.number(f"{_STOPPING}.min_improvement"):
            opennmt.leave(f"{_STOPPING}.min_improvement", "tfmp measures the gain in loss, not in perplexity.")
        else:
            draft.copy("train.early_stopping.min_improvement", f"{_STOPPING}.min_improvement")
    elif stopping:
        for key in opennmt.keys_under(_STOPPING):
            opennmt.leave(key, f"tfmp stops early on loss, BLEU or chrF, and not on {stopping}.")


def _carry_search(opennmt: TheirConfig, draft: Draft) -> None:
    draft.copy("decoding.beam_size", "params.beam_width", 1)
    draft.copy("decoding.length_penalty", "params.length_penalty", 0)
    if opennmt.number("params.length_penalty"):
        opennmt.change("params.length_penalty", "tfmp raises the length to this power, not (5 + length) / 6.")
    draft.copy("decoding.max_output_length", "params.maximum_decoding_length")
    _carry_sampling(opennmt, draft)
    if opennmt.text("infer.batch_type") == "tokens":
        opennmt.leave("infer.batch_type", "`decoding.batch_size` counts sentences.")
    else:
        draft.copy("decoding.batch_size", "infer.batch_size")


def _carry_sampling(opennmt: TheirConfig, draft: Draft) -> None:
    """There, 1 takes the likeliest token and is the default, and 0 draws from all of them."""
    if (topk := opennmt.number("params.sampling_topk")) in (None, 1):
        if opennmt.number("params.sampling_temperature") not in (None, 1):
            opennmt.leave("params.sampling_temperature", "it had no effect without `params.sampling_topk`.")
        return
    draft.set("decoding.sampling_topk", topk or None, "params.sampling_topk")
    draft.copy("decoding.sampling_temperature", "params.sampling_temperature", 1)
    if (opennmt.number("params.beam_width") or 1) > 1:
        opennmt.change("params.beam_width", "tfmp samples in place of a beam search, and not within one.")
