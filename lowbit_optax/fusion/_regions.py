"""Finds the elementwise region around each parameter's state."""

from typing import NamedTuple

from ..blocks import REDUCTIONS, Kind, Layout, Port
from ..formats import EXACT
from ._graph import Graph
from ._markers import STORING, decode_p, encode_p, keep_p, move_p, noise_p
from ._node import SMALL, Node
from ._translate import F32, is_elementwise


class Time(NamedTuple):
    """When a value can be known: after how many encodings, and how many passes over the state, in sequence."""

    encodings: int = 0
    passes: int = 0


class Target(NamedTuple):
    """What a region's kernels run on."""

    layout: Layout
    implementation: str | None

    def shared_with(self, other: "Target") -> "Target | None":
        """What suits both, if anything does."""
        both = Target(self.layout, self.implementation or other.implementation)
        return both if other in (both, both._replace(implementation=None)) else None


class Regions:
    """Assigns to a region every value that is an elementwise function of decoded state.

    A region is named by the position of one of its `decode` or `encode` nodes. Regions that meet are merged.

    With `in_kernels`, kernels also take the broadcasts and reductions that XLA's CPU compiler would write out in full.
    A reduced value that owes nothing to the state, as in a gradient's norm, then gets a region to itself. With
    `in_pieces`, a large leaf's launch takes those that its kernel cannot, and does them around it a piece at a time.

    Attributes:
        targets: For each region, what it runs on.
        lone: The regions of such reduced values, by value.
        times: For each node, when it can run.
        elementwise: For each node, whether a block program can compute it.
        coded: The values that only a kernel should compute, because their state is not plain float32 on the device.
    """

    def __init__(self, graph: Graph, in_kernels: bool, in_pieces: bool) -> None:
        self.graph, self.in_kernels, self.in_pieces = graph, in_kernels, in_pieces
        self.targets = {
            position: Target(node.params["layout"], node.params["implementation"])
            for position, node in enumerate(graph.nodes)
            if node.primitive in (decode_p, encode_p)
        }
        self.lone: dict[int, int] = {}
        quantized = [i for i in self.targets if graph.nodes[i].primitive is decode_p and _is_quantized(graph.nodes[i])]
        self._by_shape = {self.targets[i].layout.shape: self.targets[i] for i in quantized if in_kernels}
        self.times: list[Time] = []
        self.elementwise = [
            is_elementwise(graph, node, in_kernels or self._is_in_pieces(node.outputs)) for node in graph.nodes
        ]
        self.coded: set[int] = set()
        self._regions: dict[int, int] = {}
        self._merged: dict[int, int] = {}
        self._decoded: dict[tuple[str, tuple[int, ...]], int] = {}
        for position, node in enumerate(graph.nodes):
            self._visit(position, node)

    def of(self, value: int) -> int | None:
        region = self._regions.get(value)
        while region in self._merged:
            region = self._merged[region]
        return region

    def time(self, value: int) -> Time:
        if value not in self.graph.producers:
            return Time()
        time = self.times[self.graph.producers[value]]
        return Time(time.encodings + 1) if self.is_encoded(value) else time

    def is_encoded(self, value: int) -> bool:
        node = self.graph.producer(value)
        return node is not None and node.primitive in STORING

    def fresh_inputs(self, node: Node) -> tuple[int, ...]:
        """The codes and scales that `node` takes straight from their encoding, and not from memory."""
        if node.primitive is keep_p:
            return (node.inputs[node.params["fresh"]],)
        source = self.graph.producer(node.inputs[0]) if node.primitive is decode_p else None
        is_read_back = source is not None and source.primitive is encode_p and source.outputs == node.inputs
        return node.inputs if is_read_back else ()

    def terms(self, node: Node, region: int) -> Port | None:
        """If `node` is a reduction that the region's kernel can begin, the port for the terms that XLA is left with."""
        if node.name not in REDUCTIONS or self.is_encoded(node.inputs[0]):
            return None
        layout = self.targets[region].layout
        kept = set(range(len(layout.shape))) - set(node.params["axes"])
        in_pieces = self._is_in_pieces(node.inputs)
        if self.graph.avals[node.inputs[0]].dtype != F32 or (kept and not (self.in_kernels or in_pieces)):
            return None
        if all(axis < len(layout.leading) for axis in kept):
            return Port(Kind.BLOCK, F32)
        if self.in_kernels and 0 < len(layout.leading) <= min(kept):
            return Port(Kind.ELEMENT, F32, rows=node.name)
        return Port(Kind.ELEMENT, F32) if in_pieces else None

    def _is_in_pieces(self, values: tuple[int, ...]) -> bool:
        return self.in_pieces and any(getattr(self.graph.avals[value], "size", 0) >= SMALL for value in values)

    def _visit(self, position: int, node: Node) -> None:
        if fresh := self.fresh_inputs(node):
            return self._visit_beside_encoding(node, fresh)
        encodings = max((self.time(value).encodings for value in node.inputs), default=0)
        region = position if node.primitive is decode_p else self._join(position, node, encodings)
        if node.primitive is decode_p:
            self._decoded[node.params["path"], node.params["layout"].shape] = node.outputs[0]
        times = [Time(encodings)]
        for value in node.inputs:
            time, source = self.time(value), self.of(value)
            if source is None and node.name in REDUCTIONS:
                source = self._lone_region(node, value)
            times.append(time if source in (None, region) else Time(time.encodings, time.passes + 1))
        self.times.append(max(times))
        if region is not None:
            self._regions.update(dict.fromkeys(node.outputs, region))
            if self._is_coded(node):
                self.coded.update(node.outputs)

    def _visit_beside_encoding(self, node: Node, fresh: tuple[int, ...]) -> None:
        """It runs with the encoding, once its other inputs are known."""
        others = [self.time(value) for value in node.inputs if value not in fresh]
        self.times.append(max([self.times[self.graph.producers[fresh[0]]], *others]))
        self._regions.update(dict.fromkeys(node.outputs, self._regions[fresh[0]]))
        self.coded.update(node.outputs)

    def _lone_region(self, node: Node, value: int) -> int | None:
        region, target = self.graph.producers.get(value), self._by_shape.get(self.graph.avals[value].shape)
        if region is None or not self.elementwise[region] or target is None or target.layout.size < SMALL:
            return None
        self.targets[region] = target
        return self.lone.setdefault(value, region) if self.terms(node, region) else None

    def _join(self, position: int, node: Node, encodings: int) -> int | None:
        """The region that `node` extends. It must not feed on that region's own encoded results."""
        if not self.elementwise[position] and node.primitive is not encode_p:
            return None
        region = position if node.primitive is encode_p else None
        sources, shape = node.inputs, self.graph.avals[node.outputs[0]].shape
        if node.primitive is noise_p:  # Weights are rounded in the kernel even when XLA computes their update.
            sources += (self._decoded.get((node.params["path"], shape), sources[0]),)
        for value in sources:
            other = None if self.is_encoded(value) else self.of(value)
            if other is None or other == region or self.times[other].encodings != encodings:
                continue
            if node.primitive is not encode_p and self.targets[other].layout.shape != shape:
                continue
            if region is None:
                region = other
            elif common := self.targets[region].shared_with(self.targets[other]):
                self.targets[other] = common
                self._merged[region], region = other, other
        return region

    def _is_coded(self, node: Node) -> bool:
        if node.primitive is not decode_p:
            return node.primitive is encode_p or not self.coded.isdisjoint(node.inputs)
        source = self.graph.producer(node.inputs[0])
        is_offloaded = source is not None and source.primitive is move_p
        return is_offloaded or _is_quantized(node)


def _is_quantized(node: Node) -> bool:
    return any(format != EXACT for format in node.params["codec"].formats)
