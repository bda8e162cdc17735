"""Predicts a step's peak memory on one GPU from its sizes, so that what cannot fit need not be compiled.

The peak comes where the backward pass starts: the state, what each block saved, the logits and their gradient.
"""

from tfmp.config import ModelConfig
from tfmp.data.tokenizer import Vocabulary
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.kernels.interface import tokens_a_chunk
from tfmp.models.blocks import adapted_blocks, layer_sizes
from tfmp.precisions import PRECISIONS

_FLOAT32 = 4


def weight_count(model: ModelConfig, vocabulary: Vocabulary) -> int:
    """Of the matrices, beside which the vectors hardly count."""
    return sum(_weights_by_part(model, vocabulary).values())


def _weights_by_part(model: ModelConfig, vocabulary: Vocabulary) -> dict[str, int]:
    """By the start of their names."""
    hidden = model.hidden_size
    return {
        **{f"{name}.": sum(block.weights for block in layer) for name, layer in layer_sizes(model).items()},
        "target_embedding.table": vocabulary.target_size * hidden,
        "source_embedding.table": vocabulary.source_size * hidden * model.has_source_table,
        "output.table": vocabulary.target_size * hidden * model.has_output_table,
    }


def _trained_and_frozen(workload: Workload) -> tuple[int, int]:
    """A layer counts as trained unless all of it is frozen."""
    model, train = workload.config.model, workload.config.train
    parts = _weights_by_part(model, workload.vocabulary)
    if train.lora:
        a_rank = sum(block.weights_a_rank for block in adapted_blocks(model, train).values())
        return train.lora.rank * a_rank, sum(parts.values())
    frozen = sum(count for name, count in parts.items() if train.freezes(name))
    return sum(parts.values()) - frozen, frozen


def state_bytes(workload: Workload) -> int:
    """A trained weight, its moving average, its 16-bit copy and Adam's two moments; and a frozen weight alone.

    Muon stores one moment for a matrix, and its batches take the room of the second while it updates.
    """
    (trained, frozen), item = _trained_and_frozen(workload), _item_bytes(workload)
    moments = 2 * _FLOAT32 * trained // (workload.shape.replicas if workload.config.train.shard_optimizer else 1)
    return (
        moments
        + trained * (_FLOAT32 * (1 + bool(workload.config.optimizer.ema_decay)) + 2 * (item == 2))
        + frozen * item
    )


def predicted_peak(workload: Workload) -> int:
    shape, item, (weights, frozen) = workload.shape, _item_bytes(workload), _trained_and_frozen(workload)
    saved = shape.batch_tokens * _bytes_a_token(workload) + _output_bytes(workload)
    if workload.runtime.precision == "fp8" and not workload.config.train.recompute:
        saved += frozen  # their fp8 form, which for a trained weight takes the place of its 16-bit copy
    gradients = weights * item  # they take the place of what was saved
    sums = weights * _FLOAT32 * ((shape.micro_batches > 1) + 2 * (shape.replicas > 1))
    return state_bytes(workload) + max(saved, gradients) + min(saved, gradients) // 2 + sums


def _output_bytes(workload: Workload) -> int:
    """The logits that are held at once and their gradient, and the table's gradient where chunks add up to it."""
    train, item, size = workload.config.train, _item_bytes(workload), workload.vocabulary.target_size
    passes, tokens = 1 + bool(train.rdrop_weight), workload.shape.batch_tokens
    a_logit = item * (3 if item == _FLOAT32 else 2)  # XLA keeps what the loss works out, where in 16 bits it redoes it
    if "loss" not in workload.kernels.fused:
        a_logit += (_FLOAT32 + item) * (passes - 1)  # R-Drop's probabilities and their gradient
    held = min(tokens, tokens_a_chunk(size, item * passes) or tokens)
    table = size * workload.config.model.hidden_size
    if train.lora:  # new tokens' rows are added to a copy of it
        table *= (item + _FLOAT32) * bool(train.lora.new_tokens)
    else:
        table *= _FLOAT32 * (held < tokens)
    return passes * held * size * a_logit + table


def _item_bytes(workload: Workload) -> int:
    return 2 if PRECISIONS[workload.runtime.precision].is_mixed else _FLOAT32


def _bytes_a_token(workload: Workload) -> int:
    """For one token on each side."""
    config, item = workload.config, _item_bytes(workload)
    model, hidden = config.model, config.model.hidden_size
    scores = model.heads * workload.shape.width * (1 + bool(model.attention_dropout))
    scores += 2 * (model.attention_size - model.key_size)  # the reference repeats keys and values for each query head
    scores *= "attention" not in workload.kernels.fused
    blocks = [block.saved + scores * block.attends for layer in layer_sizes(model).values() for block in layer]
    saved = 2 * hidden * len(blocks) + max(blocks) if config.train.recompute else sum(blocks)
    if item == _FLOAT32:  # XLA then keeps what the norms work out, where in 16 bits it does that again
        saved += hidden * len(blocks)
    return item * saved * (1 + bool(config.train.rdrop_weight))
