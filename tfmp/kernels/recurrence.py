"""An LSTM over packed rows, which forgets its state where a sentence starts.

The gradient is by hand: it makes the recurrent kernel's gradient one large matmul, and TensorFlow's XLA
cannot differentiate `keras.ops.scan`. That scan's outputs must be shaped as its carry, hence the spare
entries in the carries.
"""

from collections.abc import Callable
from typing import Any

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.interface import Tensor
from tfmp.kernels.tensors import shape_of, to_float32

_FORGET_OFFSET = 1.0  # so that a new cell starts by remembering


def lstm_step(inputs: Tensor, kernel: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The next hidden state, cell (float32) and gate inputs. Each is [directions, rows, size]."""
    gates = inputs + ops.matmul(hidden, kernel)
    enter, forget, candidate, leave = _open(gates)
    cell = forget * cell + enter * candidate
    return ops.cast(leave * ops.tanh(cell), inputs.dtype), cell, gates


def lstm(inputs: Tensor, kernel: Tensor, continues: Tensor) -> Tensor:
    """Hidden states [time, directions, rows, size].

    `inputs` are already projected to the four gates, `kernel` is [directions, size, 4 * size], and
    `continues` [time, directions, rows, 1] is 0 where the state resets.
    """
    dtype, (steps, *state_shape, gate_size) = inputs.dtype, shape_of(inputs)
    size = gate_size // 4

    def zeros(width: int, dtype: Any) -> Tensor:
        return ops.zeros((*state_shape, width), dtype)

    @ops.custom_gradient
    def scanned(inputs: Tensor, kernel: Tensor, carries: Tensor) -> Any:
        def forward(state: Any, now: Any) -> Any:
            (hidden, cell, _), (step_inputs, carry) = state, now
            state = lstm_step(step_inputs, kernel, hidden * ops.cast(carry, dtype), cell * carry)
            return state, state

        start = (zeros(size, dtype), zeros(size, "float32"), zeros(gate_size, dtype))
        hiddens, cells, gates = _scan(forward, start, (inputs, carries), steps)

        def backward(state: Any, now: Any) -> Any:
            (d_hidden, d_cell, _), (upstream, step_gates, cell, earlier_cell, carry) = state, now
            enter, forget, candidate, leave = _open(step_gates)
            squashed = ops.tanh(cell)
            d_hidden = d_hidden + to_float32(upstream)
            d_cell = d_cell + d_hidden * leave * (1 - squashed * squashed)
            parts = [
                d_cell * candidate * enter * (1 - enter),
                d_cell * earlier_cell * forget * (1 - forget),
                d_cell * enter * (1 - candidate * candidate),
                d_hidden * squashed * leave * (1 - leave),
            ]
            d_gates = ops.cast(ops.concatenate(parts, axis=-1), dtype)
            d_earlier = to_float32(ops.einsum("drg,dsg->drs", d_gates, kernel))
            state = (d_earlier * carry, d_cell * forget * carry, d_gates)
            return state, state

        def gradient(upstream: Tensor) -> tuple[Tensor, Tensor, None]:
            end = (zeros(size, "float32"), zeros(size, "float32"), zeros(gate_size, dtype))
            history = (upstream, gates, cells, ops.roll(cells, 1, axis=0) * carries, carries)
            _, _, d_gates = _scan(backward, end, history, steps, reverse=True)
            earlier_hiddens = ops.roll(hiddens, 1, axis=0) * ops.cast(carries, dtype)
            return d_gates, ops.einsum("tdrs,tdrg->dsg", earlier_hiddens, d_gates), None

        return hiddens, gradient

    return scanned(inputs, kernel, to_float32(continues))


def _scan(advance: Callable[..., Any], start: Any, inputs: Any, steps: Any, reverse: bool = False) -> Any:
    """The state after each step. Keras's scan needs to know the number of steps, which an exported model may not."""
    if isinstance(steps, int):
        return ops.scan(advance, start, inputs, length=steps, reverse=reverse)[1]

    def one_step(carried: Any) -> Any:
        done, state, states = carried
        at = steps - 1 - done if reverse else done
        state, _ = advance(state, [x[at] for x in inputs])
        return done + 1, state, [bridge.set_rows(x, at[None], new[None]) for x, new in zip(states, state, strict=True)]

    states = [ops.zeros((steps, *shape_of(x)), x.dtype) for x in start]
    return bridge.while_loop(lambda carried: carried[0] < steps, one_step, (ops.zeros((), "int32"), start, states))[2]


def _open(gates: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    enter, forget, candidate, leave = ops.split(to_float32(gates), 4, axis=-1)
    return ops.sigmoid(enter), ops.sigmoid(forget + _FORGET_OFFSET), ops.tanh(candidate), ops.sigmoid(leave)
