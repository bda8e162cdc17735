"""The search, as one loop on the device. It works on a few sentences at a time, and one that ends gives up its slot."""

from typing import Any, NamedTuple

import keras
from keras import ops

from tfmp.engines.base import Tensor
from tfmp.generate.beams import Beams, Found, Requests, Search, extend_beams, start_beams
from tfmp.generate.predictor import Predictor, States
from tfmp.generate.shortlists import pick
from tfmp.kernels.bridges import bridge
from tfmp.kernels.tensors import shape_of, to_float32
from tfmp.layers.context import DecodeSizes, DecodeState


class _Pool(NamedTuple):
    beams: Beams
    states: States


class _Progress(NamedTuple):
    pool: _Pool
    rows: Tensor  # which request each slot holds
    admitted: Tensor
    found: Found


def search_all(predictor: Predictor, requests: Requests, slots: Any, intake: Any, search: Search) -> Found:
    """Unused requests come last. Whenever `intake` of the `slots` are free, that many more sources are encoded."""
    (spare, width), capacity = shape_of(requests.source_ids), shape_of(requests.prefixes)[1]
    sizes, count = DecodeSizes(slots, search.beams, width, capacity), ops.sum(ops.cast(requests.limits > 0, "int32"))
    # One more unused request, which an empty slot holds.
    requests = _map(lambda x: ops.concatenate([x, ops.zeros_like(x[:1])]), requests)

    def beams_for(rows: Tensor) -> Beams:
        return start_beams(_map(lambda x: ops.take(x, rows, axis=0), requests), search)

    def extend(pool: _Pool) -> _Pool:
        log_probabilities, states = predictor.next_token(
            pool.beams.alive["last"], pool.beams.positions, pool.states, sizes
        )
        beams, parents = extend_beams(pool.beams, log_probabilities, search)
        return _Pool(
            beams, [state._replace(hypotheses=_map(lambda x: pick(x, parents), state.hypotheses)) for state in states]
        )

    def admit_and_extend(before: _Progress) -> _Progress:
        free = ops.top_k(to_float32(ops.logical_not(before.pool.beams.is_active)), intake)[1]
        rows, admitted = (
            ops.minimum(before.admitted + ops.arange(intake, dtype="int32"), spare),
            before.admitted + intake,
        )

        def is_worth_a_step(pool: _Pool) -> Tensor:
            active = ops.sum(ops.cast(pool.beams.is_active, "int32"))
            return active > ops.where(admitted < count, slots - intake, 0)

        pool = bridge.while_loop(is_worth_a_step, extend, _admitted(before.pool, free, beams_for(rows), predictor))
        rows = bridge.set_rows(before.rows, free, rows)
        return _Progress(pool, rows, admitted, _with_rows(before.found, rows, pool.beams.found))

    empty = ops.zeros((slots,), "int32") + spare
    start = _Progress(
        _Pool(beams_for(empty), predictor.start(sizes)),
        empty,
        ops.zeros((), "int32"),
        start_beams(requests, search).found,
    )
    found = bridge.while_loop(lambda progress: progress.admitted < count, admit_and_extend, start).found
    return _map(lambda x: x[:-1], found)


def _admitted(pool: _Pool, slots: Tensor, beams: Beams, predictor: Predictor) -> _Pool:
    """The cache stays as it is, since a new hypothesis has no ancestors in it."""

    def cleared(x: Tensor) -> Tensor:
        return bridge.set_rows(x, slots, ops.zeros((shape_of(slots)[0], *shape_of(x)[1:]), x.dtype))

    states = [
        DecodeState(_with_rows(state.source, slots, source), state.cache, _map(cleared, state.hypotheses))
        for state, source in zip(pool.states, predictor.read_sources(beams.requests.source_ids), strict=True)
    ]
    return _Pool(_with_rows(pool.beams, slots, beams), states)


def _with_rows(nest: Any, rows: Tensor, values: Any) -> Any:
    return _map(lambda x, new: bridge.set_rows(x, rows, new), nest, values)


_map = keras.tree.map_structure
