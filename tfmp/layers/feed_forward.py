"""The feed-forward block."""

from tfmp.config.model import BlockSize, ModelConfig
from tfmp.errors import InputError
from tfmp.kernels.interface import RELU, Activation, Tensor
from tfmp.layers.context import INFERENCE, Pass, Rows, Step
from tfmp.layers.stack import Block


class FeedForward(Block):
    kind = "feed_forward"
    input_role = "inner"
    mixes_positions = False

    def __init__(self, name: str, policy: str, config: ModelConfig) -> None:
        if (own := config.feed_forward) is None:
            raise InputError(
                f"The model {config.type!r} uses FeedForward, and has no settings for it. Subclass "
                "tfmp.models.Transformer, or add a `feed_forward` property with a tfmp.models.FeedForwardConfig."
            )
        super().__init__(name, policy, config, own.size)
        self.inner = self.new_dense("inner", config.hidden_size, (own.size,) * (1 + own.is_gated))
        self._activation, self._rate = Activation(own.activation, own.is_gated), own.dropout

    def call(self, x: Tensor, rows: Rows) -> Tensor:
        return self._expand(x, rows.run)

    def decode(self, x: Tensor, step: Step) -> Tensor:
        return self._expand(x, INFERENCE)

    def size(self) -> BlockSize:
        """A ReLU's input is not kept."""
        size = super().size()
        return size._replace(saved=size.saved - self.inner.kernel.shape[1] * (self._activation == RELU))

    def _expand(self, x: Tensor, run: Pass) -> Tensor:
        dropout = run.dropout(self._rate, self.name)
        return run.kernels.feed_forward(x, self.inner.values(), self.last.values(), self._activation, dropout)
