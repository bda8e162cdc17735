"""The LSTM's recurrent block."""

from keras import ops

from tfmp.config import ModelConfig
from tfmp.kernels.interface import Tensor
from tfmp.kernels.recurrence import lstm, lstm_step
from tfmp.kernels.tensors import shape_of
from tfmp.layers.context import DecodeSizes, DecodeState, Rows, Step
from tfmp.layers.stack import Block
from tfmp.layers.weights import WeightSpec, glorot_uniform


class Recurrent(Block):
    """With two directions each gets half of the hidden size, and one scan runs both."""

    input_role = "gates"

    def __init__(self, name: str, policy: str, config: ModelConfig, directions: int) -> None:
        super().__init__(name, policy, config, config.hidden_size)
        size = config.hidden_size // directions
        self.directions = directions
        self.gates = self.new_dense("gates", config.hidden_size, 4 * config.hidden_size)
        shape = (directions, size, 4 * size)
        self.kernel = self.new_weight("kernel", WeightSpec(shape, glorot_uniform, is_decayed=True))

    def call(self, x: Tensor, rows: Rows) -> Tensor:
        inputs = ops.split(self.gates(x, run=rows.run), self.directions, axis=-1)
        continues = ops.cast(rows.positions > 0, "float32")[..., None]
        # Read backwards, a slot carries on from the one after it, unless that one starts a sentence.
        continues_each_way = [continues, ops.roll(continues, -1, axis=1)][: self.directions]
        hidden = lstm(_to_scan_order(inputs), self._kernel(), _to_scan_order(continues_each_way))
        by_direction = ops.unstack(ops.transpose(hidden, (1, 2, 0, 3)), axis=0)
        return self.last(ops.concatenate(_flip_second(by_direction), axis=-1), run=rows.run, biased=False)

    def start(self, state: DecodeState, sizes: DecodeSizes) -> None:
        shape = (sizes.sentences, sizes.beams, self.settings.hidden_size)
        state.hypotheses[f"{self.name}.hidden"] = ops.zeros(shape, self.compute_dtype)
        state.hypotheses[f"{self.name}.cell"] = ops.zeros(shape, "float32")

    def decode(self, x: Tensor, step: Step) -> Tensor:
        keys, size, kept = (
            (f"{self.name}.hidden", f"{self.name}.cell"),
            self.settings.hidden_size,
            step.state.hypotheses,
        )
        inputs = ops.reshape(self.gates(x), (1, -1, 4 * size))
        after = lstm_step(inputs, self._kernel(), *(ops.reshape(kept[key], (1, -1, size)) for key in keys))
        kept.update((key, ops.reshape(value, shape_of(x))) for key, value in zip(keys, after, strict=False))
        return self.last(kept[keys[0]], biased=False)

    def _kernel(self) -> Tensor:
        return ops.cast(self.kernel.value, self.compute_dtype)


def _flip_second(directions: list[Tensor]) -> list[Tensor]:
    return [ops.flip(x, axis=1) if index else x for index, x in enumerate(directions)]


def _to_scan_order(directions: list[Tensor]) -> Tensor:
    return ops.transpose(ops.stack(_flip_second(directions)), (2, 0, 1, 3))
