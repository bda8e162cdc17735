"""Walks a TensorFlow graph, through its loops and called functions, with what is known of each node's tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfmp.engines.facts import layer_in
from tfmp.engines.tensorflow.internals import output_position

_KEEPS_A_SCALAR = ("Identity", "Cast", "Max")


@dataclass(frozen=True)
class Site:
    """A node, and the function that it is in."""

    node: Any
    count: int | None  # how often it runs; None in a loop whose length is not stated
    layer: int | None
    neighbours: dict[str, Any]
    argument_shapes: dict[str, Any]

    def producer(self, position: int) -> Any:
        return self.neighbours.get(self.node.input[position].split(":")[0])

    def input_shape(self, position: int) -> list[int] | None:
        name, *rest = self.node.input[position].split(":")
        if name not in self.neighbours:
            return _static(self.argument_shapes.get(name, []), 0)
        producer = self.neighbours[name]
        # In a function an input is `node:output:index`, and in a graph `node:index` or `node`.
        first = output_position(producer.op, rest[0]) if len(rest) == 2 else 0
        return _static(_output_shapes(producer), first + (int(rest[-1]) if rest else 0))

    def output_shape(self) -> list[int] | None:
        return _static(_output_shapes(self.node), 0)

    def attribute(self, name: str) -> Any:
        """Reading a missing key of a protocol buffer's map would add it."""
        return self.node.attr[name] if name in self.node.attr else None  # noqa: SIM401


def walk(
    nodes: Sequence[Any],
    library: dict[str, Any],
    count: int | None = 1,
    layer: int | None = None,
    argument_shapes: dict[str, Any] | None = None,
) -> Iterator[Site]:
    neighbours = {node.name: node for node in nodes}
    for node in nodes:
        site = Site(node, count, layer_in(node.name, layer), neighbours, argument_shapes or {})
        yield site
        called = [node.op, *(value.func.name for value in node.attr.values() if value.HasField("func"))]
        called += [function.name for value in node.attr.values() for function in value.list.func]
        for definition in (library[name] for name in called if name in library):
            arguments = {
                argument.name: definition.arg_attr[index].attr["_output_shapes"].list.shape
                for index, argument in enumerate(definition.signature.input_arg)
            }
            repeats = _repeats(site)
            yield from walk(
                _live_nodes(definition), library, count and repeats and count * repeats, site.layer, arguments
            )


def _live_nodes(definition: Any) -> list[Any]:
    """A graph also holds what nothing uses, such as the gradient of the input, and that is never run."""
    nodes = {node.name: node for node in definition.node_def}
    waiting, live = [*definition.ret.values(), *definition.control_ret.values()], set()
    while waiting:
        name = waiting.pop().lstrip("^").split(":")[0]
        if name in nodes and name not in live:
            live.add(name)
            waiting += nodes[name].input
    return [node for name, node in nodes.items() if name in live]


def _repeats(site: Site) -> int | None:
    """A loop's stated maximum, and 1 for any other call."""
    if site.node.op not in ("While", "StatelessWhile"):
        return 1
    limit = site.producer(1)
    while limit is not None and limit.op in _KEEPS_A_SCALAR:
        limit = site.neighbours.get(limit.input[0].split(":")[0])
    if limit is None or limit.op != "Const":
        return None
    turns = int(tf.make_ndarray(limit.attr["value"].tensor).max())
    return turns if turns > 0 else None


def _output_shapes(node: Any) -> Sequence[Any]:
    return node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else []


def _static(shapes: Sequence[Any], index: int) -> list[int] | None:
    if index >= len(shapes) or shapes[index].unknown_rank or any(each.size < 0 for each in shapes[index].dim):
        return None
    return [each.size for each in shapes[index].dim]
