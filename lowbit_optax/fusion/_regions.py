"""Finds the elementwise region around each parameter's state."""

from typing import NamedTuple

from ..formats import EXACT
from ._graph import Graph, Node
from ._markers import decode_p, encode_p, move_p, noise_p
from ._translate import is_elementwise


class Time(NamedTuple):
    """When a value can be known: after how many encodings, and how many passes over the state, in sequence."""

    encodings: int = 0
    passes: int = 0


class Regions:
    """Assigns to a region every value that is an elementwise function of decoded state.

    A region is named by the position of one of its `decode` or `encode` nodes. Regions that meet are merged.

    Attributes:
        times: For each node, when it can run.
        elementwise: For each node, whether a block program can compute it.
        coded: The values that only a kernel should compute, because their state is not plain float32 on the device.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.times: list[Time] = []
        self.elementwise = [is_elementwise(graph, node) for node in graph.nodes]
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
        return node is not None and node.primitive is encode_p

    def _visit(self, position: int, node: Node) -> None:
        encodings = max((self.time(value).encodings for value in node.inputs), default=0)
        region = position if node.primitive is decode_p else self._join(position, node, encodings)
        if node.primitive is decode_p:
            self._decoded[node.params["path"], node.params["layout"].shape] = node.outputs[0]
        times = [Time(encodings)]
        for value in node.inputs:
            time, source = self.time(value), self.of(value)
            times.append(time if source in (None, region) else Time(time.encodings, time.passes + 1))
        self.times.append(max(times))
        if region is not None:
            self._regions.update(dict.fromkeys(node.outputs, region))
            if self._is_coded(node):
                self.coded.update(node.outputs)

    def _join(self, position: int, node: Node, encodings: int) -> int | None:
        """The region that `node` extends. It must not feed on that region's own encoded results."""
        if not self.elementwise[position] and node.primitive is not encode_p:
            return None
        region = position if node.primitive is encode_p else None
        sources = node.inputs
        if node.primitive is noise_p:  # Weights are rounded in the kernel even when XLA computes their update.
            sources += (self._decoded.get((node.params["path"], node.params["avals"][0].shape), sources[0]),)
        for value in sources:
            other = None if self.is_encoded(value) else self.of(value)
            if other is None or other == region or self.times[other].encodings != encodings:
                continue
            if region is None:
                region = other
            elif all(self._param(region, key) == self._param(other, key) for key in ("layout", "implementation")):
                self._merged[region], region = other, other
        return region

    def _param(self, region: int, key: str) -> object:
        return self.graph.nodes[region].params[key]

    def _is_coded(self, node: Node) -> bool:
        if node.primitive is not decode_p:
            return node.primitive is encode_p or not self.coded.isdisjoint(node.inputs)
        source = self.graph.producer(node.inputs[0])
        is_offloaded = source is not None and source.primitive is move_p
        return is_offloaded or any(format != EXACT for format in node.params["codec"].formats)
