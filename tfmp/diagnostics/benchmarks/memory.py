"""Predicts a step's peak memory on one GPU from its sizes, so that what cannot fit need not be compiled.

The peak comes where the backward pass starts: the state, what each block saved, the logits and their gradient.
A trial still confirms the batch that is chosen.
"""

from tfmp.config import ModelConfig
from tfmp.data.tokenizer import Vocabulary
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.models.blocks import layer_sizes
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


def _trained_weights(workload: Workload) -> int:
    """A layer counts unless all of it is frozen."""
    parts = _weights_by_part(workload.config.model, workload.vocabulary)
    return sum(count for name, count in parts.items() if not workload.config.train.freezes(name))


def state_bytes(workload: Workload) -> int:
    """The weights, the moving average, the 16-bit copies and Adam's two moments.

    Muon stores one moment for a matrix, and its batches take the room of the second while it updates.
    """
    config = workload.config
    a_weight = _FLOAT32 * (1 + bool(config.optimizer.ema_decay)) + 2 * (_item_bytes(workload) == 2)
    return a_weight * weight_count(config.model, workload.vocabulary) + 2 * _FLOAT32 * _trained_weights(workload)


def predicted_peak(workload: Workload) -> int:
    shape, item, weights = workload.shape, _item_bytes(workload), _trained_weights(workload)
    saved = shape.batch_tokens * _bytes_a_token(workload)
    gradients = weights * item  # they take the place of what was saved
    sums = weights * _FLOAT32 * ((shape.micro_batches > 1) + 2 * (shape.replicas > 1))
    return state_bytes(workload) + max(saved, gradients) + min(saved, gradients) // 2 + sums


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
    logits = 2 * workload.vocabulary.target_size
    if item == _FLOAT32:  # XLA then keeps what the norms and the loss work out, where in 16 bits it does that again
        saved, logits = saved + hidden * len(blocks), logits * 3 // 2
    if config.train.rdrop_weight:  # two passes, each with its probabilities and their gradient
        return 2 * (item * (saved + logits) + (_FLOAT32 + item) * workload.vocabulary.target_size)
    return item * (saved + logits)
