"""A Transformer whose decoder has a gated convolution in place of self-attention.

tfmp train --plugin conv_plugin.py --config demo.yml --set model.type=conv_decoder --model_dir runs/conv
"""

from typing import Any

from keras import ops
from pydantic import Field

import tfmp
from tfmp import layers
from tfmp.models import Transformer


@tfmp.register_model("conv_decoder")
class ConvDecoder(Transformer):
    kernel_size: int = Field(5, ge=2)  # a key of its own, beside the Transformer's

    def decoder_layer(self, name: str, policy: str, index: int) -> list[layers.Block]:
        return [
            GatedConvolution(f"{name}.convolution", policy, self),
            layers.CrossAttention(f"{name}.cross_attention", policy, self),
            layers.FeedForward(f"{name}.ffn", policy, self),
        ]


class GatedConvolution(layers.Block):
    """Each channel is a weighted sum of its last few values, times a gate."""

    input_role = "inner"  # only that layer reads the input, so in fp8 the norm can hand it over directly

    def __init__(self, name: str, policy: str, config: ConvDecoder) -> None:
        super().__init__(name, policy, config, inner_size=config.hidden_size)
        self.inner = self.new_dense("inner", config.hidden_size, 2 * config.hidden_size)
        shape = (config.kernel_size, config.hidden_size)
        self.taps = self.new_weight("taps", layers.WeightSpec(shape, layers.glorot_uniform, is_decayed=True))

    def call(self, x: Any, rows: layers.Rows) -> Any:
        """Packed rows [rows, positions, hidden]. A token must not see into the sentence before its own."""
        value, gate = ops.split(self.inner(x, run=rows.run), 2, axis=-1)
        window = [
            ops.roll(value, back, axis=1) * ops.cast(rows.positions >= back, x.dtype)[..., None]
            for back in range(self.taps.shape[0])
        ]
        return self.last(self._mixed(window, gate), run=rows.run, biased=False)

    def start(self, state: layers.DecodeState, sizes: layers.DecodeSizes) -> None:
        """The search reorders `state.hypotheses` with its beams, and zeroes them for a new sentence."""
        for back in range(1, self.taps.shape[0]):
            shape = (sizes.sentences, sizes.beams, self.settings.hidden_size)
            state.hypotheses[f"{self.name}.{back}"] = ops.zeros(shape, self.compute_dtype)

    def decode(self, x: Any, step: layers.Step) -> Any:
        """One position [sentences, beams, hidden]."""
        value, gate = ops.split(self.inner(x), 2, axis=-1)
        keys = [f"{self.name}.{back}" for back in range(1, self.taps.shape[0])]
        window = [value, *(step.state.hypotheses[key] for key in keys)]
        step.state.hypotheses.update(zip(keys, window, strict=False))
        return self.last(self._mixed(window, gate), biased=False)

    def _mixed(self, window: list[Any], gate: Any) -> Any:
        taps = ops.cast(self.taps.value, gate.dtype)  # weights are float32
        return sum(value * taps[back] for back, value in enumerate(window)) * ops.silu(gate)
