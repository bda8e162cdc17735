"""The Transformer of Vaswani et al. (2017), and its variants: Marian and T5."""

from tfmp.config import ModelConfig
from tfmp.kernels.interface import Activation, Tensor
from tfmp.layers.attention import CrossAttention, SelfAttention
from tfmp.layers.context import INFERENCE, Pass, Rows, Step
from tfmp.layers.stack import Block

USES_POSITIONS = True


class FeedForward(Block):
    input_role = "inner"

    def __init__(self, name: str, policy: str, config: ModelConfig) -> None:
        super().__init__(name, policy, config, config.ffn_size)
        self.inner = self.new_dense("inner", config.hidden_size, config.ffn_size * (1 + config.gated_ffn))

    def call(self, x: Tensor, rows: Rows) -> Tensor:
        return self._expand(x, rows.run)

    def decode(self, x: Tensor, step: Step) -> Tensor:
        return self._expand(x, INFERENCE)

    def _expand(self, x: Tensor, run: Pass) -> Tensor:
        dropout = run.dropout(self.settings.ffn_dropout, self.name)
        activation = Activation(self.settings.activation, self.settings.gated_ffn)
        return run.kernels.feed_forward(x, self.inner.values(), self.last.values(), activation, dropout)


def encoder_layer(name: str, policy: str, config: ModelConfig) -> list[Block]:
    return [
        SelfAttention(f"{name}.self_attention", policy, config, causal=False),
        FeedForward(f"{name}.ffn", policy, config),
    ]


def decoder_layer(name: str, policy: str, config: ModelConfig) -> list[Block]:
    return [
        SelfAttention(f"{name}.self_attention", policy, config, causal=True),
        CrossAttention(f"{name}.cross_attention", policy, config),
        FeedForward(f"{name}.ffn", policy, config),
    ]
