"""Predicts a step's peak memory on one GPU from its sizes, so that what cannot fit need not be compiled.

The peak comes where the backward pass starts: the state, what each block saved, the logits and their gradient.
A trial still confirms the batch that is chosen.
"""

from tfmp.benchmarks.workload import Workload
from tfmp.config import ModelConfig
from tfmp.data.tokenizer import Vocabulary
from tfmp.precisions import PRECISIONS

_FLOAT32 = 4


def weight_count(model: ModelConfig, vocabulary: Vocabulary) -> int:
    """Of the matrices, beside which the vectors hardly count."""
    square = model.hidden_size**2
    if model.type == "lstm":
        encoder, decoder = 7 * square, 13 * square
    else:
        encoder = 4 * square + 2 * model.hidden_size * model.ffn_size
        decoder = encoder + 4 * square
    tables = vocabulary.target_size * (1 + (model.tie_embeddings == "none"))
    tables += vocabulary.source_size * (model.tie_embeddings != "all")
    return model.encoder_layers * encoder + model.decoder_layers * decoder + tables * model.hidden_size


def state_bytes(workload: Workload) -> int:
    """The weights, Adam's two moments, the moving average and the 16-bit copies."""
    config = workload.config
    a_weight = _FLOAT32 * (3 + bool(config.optimizer.ema_decay)) + 2 * (_item_bytes(workload) == 2)
    return a_weight * weight_count(config.model, workload.vocabulary)


def predicted_peak(workload: Workload) -> int:
    shape, item = workload.shape, _item_bytes(workload)
    weights = weight_count(workload.config.model, workload.vocabulary)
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
    attention = 6 * hidden  # its input, the query, key, value and context, and the residual sum
    if "attention" not in workload.kernels.fused:
        attention += model.heads * workload.shape.width * (1 + bool(model.attention_dropout))
    if model.type == "lstm":
        encoder = [14 * hidden]
    else:
        encoder = [attention, 2 * hidden + model.ffn_size * (1 + (model.activation != "relu"))]
    blocks = encoder * model.encoder_layers + [*encoder, attention] * model.decoder_layers
    saved = 2 * hidden * len(blocks) + max(blocks) if config.train.recompute else sum(blocks)
    logits = 2 * workload.vocabulary.target_size
    if item == _FLOAT32:  # XLA then keeps what the norms and the loss work out, where in 16 bits it does that again
        saved, logits = saved + hidden * len(blocks), logits * 3 // 2
    return item * (saved + logits)
