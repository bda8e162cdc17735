"""What OpenNMT-tf 2.32 means by each `--model_type`, and by `--auto_config`."""

from dataclasses import dataclass, field
from typing import Any

from tfmp.errors import InputError

Keys = dict[str, Any]  # by dotted name

# The keys of our `model` section. Its layer norms keep Keras's epsilon.
_BASE: Keys = {
    "encoder_layers": 6,
    "decoder_layers": 6,
    "hidden_size": 512,
    "ffn_size": 2048,
    "heads": 8,
    "norm": "pre",
    "norm_epsilon": 1e-3,
    "activation": "relu",
    "positions": "concatenated",
    "tie_embeddings": "none",
    "output_bias": True,
    "dropout": 0.1,
    "attention_dropout": 0.1,
    "ffn_dropout": 0.1,
}
_BIG = _BASE | {"hidden_size": 1024, "ffn_size": 4096, "heads": 16}
_TINY = _BASE | {"encoder_layers": 2, "decoder_layers": 2, "hidden_size": 64, "ffn_size": 64, "heads": 2}
_SCALING = _BIG | {"norm": "post", "tie_embeddings": "auto", "output_bias": False, "ffn_dropout": 0.0}
_SCALING_DEFAULTS: Keys = {
    "data.source_sequence_controls.end": True,
    "params.optimizer": "Adam",
    "params.optimizer_params": {"beta_1": 0.9, "beta_2": 0.98, "epsilon": 1e-8},
    "params.learning_rate": 1e-3,
    "params.decay_type": "InvSqrtDecay",
    "params.decay_params": {"warmup_steps": 4000, "initial_learning_rate": 1e-7},
    "train.batch_size": 0,
    "train.effective_batch_size": 458_752,
    "train.maximum_features_length": 175,
    "train.maximum_labels_length": 175,
    "train.keep_checkpoint_max": 10,
    "train.average_last_checkpoints": 10,
}


@dataclass(frozen=True)
class ModelType:
    model: Keys
    own_defaults: Keys = field(default_factory=dict)

    def auto_config(self, hidden_size: int) -> Keys:
        return {
            "params.optimizer": "LazyAdam",
            "params.optimizer_params": {"beta_1": 0.9, "beta_2": 0.998},
            "params.learning_rate": 2.0,
            "params.decay_type": "NoamDecay",
            "params.decay_params": {"model_dim": hidden_size, "warmup_steps": 8000},
            "params.label_smoothing": 0.1,
            "params.beam_width": 4,
            "train.batch_type": "tokens",
            "train.batch_size": 3072,
            "train.effective_batch_size": 25_000,
            "train.max_step": 500_000,
            "train.maximum_features_length": 100,
            "train.maximum_labels_length": 100,
            "train.average_last_checkpoints": 8,
        } | self.own_defaults


MODEL_TYPES = {
    "Transformer": ModelType(_BASE),
    "TransformerBase": ModelType(_BASE),
    "TransformerBaseSharedEmbeddings": ModelType(_BASE | {"tie_embeddings": "all"}),
    "TransformerBig": ModelType(_BIG),
    "TransformerBigSharedEmbeddings": ModelType(_BIG | {"tie_embeddings": "all"}),
    "TransformerTiny": ModelType(_TINY),
    "ScalingNmtEnDe": ModelType(_SCALING | {"dropout": 0.3}, _SCALING_DEFAULTS),
    "ScalingNmtEnFr": ModelType(
        _SCALING | {"attention_dropout": 0.0},
        _SCALING_DEFAULTS | {"params.learning_rate": 7e-4, "train.effective_batch_size": 655_360},
    ),
}
_UNSUPPORTED = {
    ("TransformerRelative", "TransformerBaseRelative", "TransformerBigRelative"): "tfmp has no relative positions",
    ("LuongAttention", "NMTBigV1", "NMTMediumV1", "NMTSmallV1"): (
        "tfmp's LSTM is another architecture (start a new run from the preset multi30k_lstm.yml for that)"
    ),
    ("ListenAttendSpell", "LstmCnnCrfTagger", "GPT2Small"): "it does not translate text",
}


def find_model_type(name: str, origin: str = "--model_type") -> ModelType:
    if name in MODEL_TYPES:
        return MODEL_TYPES[name]
    reason = next((why for names, why in _UNSUPPORTED.items() if name in names), "OpenNMT-tf has no such type")
    raise InputError(f"{origin}: {name} cannot be imported: {reason}. These can: {', '.join(MODEL_TYPES)}.")
