"""The LSTM's layers. It has no keys of its own."""

from collections.abc import Mapping
from typing import ClassVar

from tfmp import layers
from tfmp.config.model import BlockSize, ModelConfig


class LSTM(ModelConfig):
    unfused: ClassVar[Mapping[str, str]] = {"recurrence": "the LSTM has no fused kernel"}
    retired_keys: ClassVar[tuple[str, ...]] = (
        *("ffn_size", "ffn_dropout", "norm", "activation", "gated_ffn"),
        *("positions", "relative_buckets", "relative_max_distance"),
    )

    def encoder_layer(self, name: str, policy: str, index: int) -> list["layers.Block"]:
        from tfmp.models.lstm.model import Recurrent

        return [Recurrent(f"{name}.lstm", policy, self, directions=2)]

    def decoder_layer(self, name: str, policy: str, index: int) -> list["layers.Block"]:
        from tfmp.models.lstm.model import Recurrent

        return [
            Recurrent(f"{name}.lstm", policy, self, directions=1),
            layers.CrossAttention(f"{name}.cross_attention", policy, self),
        ]

    def block_sizes(self, stack: str) -> list[BlockSize]:
        hidden = self.hidden_size
        recurrent = BlockSize(7 * hidden**2, 14 * hidden, names=("lstm", ""), weights_a_rank=7 * hidden)
        if stack == "encoder":
            return [recurrent]
        return [recurrent._replace(weights=9 * hidden**2), self.attention_block_size("cross_attention")]
