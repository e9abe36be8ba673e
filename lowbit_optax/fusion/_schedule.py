"""Divides a graph into kernel launches and the nodes left to XLA, and puts them in order.

Each region gets one launch that writes its new state and, where they are elementwise, the updates or new weights.
If XLA needs one of the region's values first, such as a norm, an earlier launch reads the state to give just that.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray

from ..blocks import REDUCTIONS, Kind, Layout, Port, Program
from ._graph import Graph
from ._markers import STORING, decode_p, encode_p, keep_p, lost_p, move_p, noise_p, stored_port, stored_ports
from ._node import SMALL, Node
from ._regions import Regions, Time
from ._translate import ProgramBuilder

# Leaves under SMALL elements share launches. A large one goes alone, so that its gradient can be freed at once.
GROUP = 32


class Member(NamedTuple):
    """One leaf's part in a launch: the graph's values for each of the program's ports.

    An input may have yet to be broadcast, and an output may be the result of a reduction that the program only begins.
    """

    layout: Layout
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Launch(NamedTuple):
    """One kernel call. On a CPU it also waits for the values in `after`, which it does not read.

    A `wide` one is of one large leaf, with broadcasts or reductions along some axes to be done around the kernel.
    """

    program: Program
    implementation: str | None
    members: tuple[Member, ...]
    wide: bool
    after: tuple[int, ...] = ()


class Memory(NamedTuple):
    """How the launches are to use memory.

    Attributes:
        spare: The graph's inputs that the output in the same position may overwrite.
        waits: Pairs of such an input and the inputs to wait for before overwriting it.
        in_turn: Whether launches that need new arrays go one after another. XLA's CPU compiler would start them all
            at once, and so hold every parameter's updates; in turn, each reuses the memory of those before it.
        in_kernels: Whether kernels take the broadcasts and reductions around them, as `Regions` describes.
        in_pieces: Whether large leaves' launches take those that are left.
    """

    spare: frozenset[int] = frozenset()
    waits: tuple[tuple[int, tuple[int, ...]], ...] = ()
    in_turn: bool = False
    in_kernels: bool = False
    in_pieces: bool = False


class Schedule(NamedTuple):
    """The steps that compute a graph's outputs.

    Attributes:
        steps: Nodes and launches, each after those it needs.
        fetched: Launch inputs that must first be fetched, and the values in host memory that they come from.
        stashed: Launch outputs that go to host memory, and the values that they become there.
    """

    steps: list[Node | Launch]
    fetched: dict[int, int]
    stashed: dict[int, int]


def schedule(graph: Graph, memory: Memory) -> Schedule:
    replaces = {new: old for new, old in zip(graph.outputs, graph.inputs) if old in memory.spare}
    plan = _Scheduler(Regions(graph, memory.in_kernels, memory.in_pieces), replaces).run()
    return plan._replace(steps=list(_with_waits(plan.steps, memory)))


def _with_waits(steps: Iterable[Node | Launch], memory: Memory) -> Iterable[Node | Launch]:
    waits = dict(memory.waits)
    previous: list[int] = []
    for step in steps:
        if isinstance(step, Launch):
            ports, aliases = step.program.outputs, dict(step.program.aliases)
            overwritten = [member.inputs[source] for member in step.members for source in aliases]
            after = [value for old in overwritten for value in waits.get(old, ())]
            allocated = [port.kind for i, port in enumerate(ports) if i not in aliases.values()]
            if memory.in_turn and Kind.ELEMENT in allocated:
                smallest = min(range(len(ports)), key=lambda i: ports[i].kind)
                after, previous = after + previous, [step.members[0].outputs[smallest]]
            step = step._replace(after=tuple(dict.fromkeys(after)))
        yield step


@dataclasses.dataclass
class _Pass:
    """The values that one pass over a region gives."""

    builder: ProgramBuilder = dataclasses.field(default_factory=ProgramBuilder)
    ops: dict[int, int] = dataclasses.field(default_factory=dict)
    results: dict[int, tuple[int, Port]] = dataclasses.field(default_factory=dict)


class _Scheduler:
    def __init__(self, regions: Regions, replaces: dict[int, int]) -> None:
        self.graph, self.regions = regions.graph, regions
        moves = [node for node in self.graph.nodes if node.primitive is move_p]
        to_host = [node for node in moves if node.params["space"] == jax.memory.Space.Host]
        self.fetched = {
            node.outputs[0]: node.inputs[0] for node in moves if node.params["space"] != jax.memory.Space.Host
        }
        self.stashed = {
            node.inputs[0]: node.outputs[0] for node in to_host if self.regions.of(node.inputs[0]) is not None
        }
        self.before_stash = {after: before for before, after in self.stashed.items()}
        after_fetch = {before: after for after, before in self.fetched.items()}
        self.replaces = {self.before_stash.get(new, new): after_fetch.get(old, old) for new, old in replaces.items()}
        self.kernels: dict[tuple[int, Time], _Pass] = collections.defaultdict(_Pass)
        self.in_xla: set[int] = set()
        self.last: dict[int, Time] = {}
        self.wanted: list[int] = []
        self.readers: dict[int | None, int] = {}

    def run(self) -> Schedule:
        graph = self.graph
        outputs = [self.before_stash.get(value, value) for value in graph.outputs]
        stored_first = sorted(outputs, key=lambda value: not self.regions.is_encoded(value))
        finals = {value: region for value in stored_first if (region := self.regions.of(value)) is not None}
        for value, region in finals.items():
            self.last[region] = max(self.last.get(region, Time()), self._time(value))
        for value, region in finals.items():
            self._give(region, self.last[region], value)
        self.wanted += [value for value in outputs if value not in finals and not self._give_beside_its_source(value)]
        for position, node in enumerate(graph.nodes):
            if node.effectful:
                self._leave_to_xla(position)
        seen = {value for value in finals if self.regions.is_encoded(value)}
        while self.wanted:
            if (value := self.wanted.pop()) not in seen:
                seen.add(value)
                self._provide(value)
        steps: list[tuple[Any, Node | Launch]] = [((self.regions.times[i], 0, i), graph.nodes[i]) for i in self.in_xla]
        steps += [((time, 1, i), launch) for i, (time, launch) in enumerate(self._launches())]
        return Schedule([step for _, step in sorted(steps, key=lambda pair: pair[0])], self.fetched, self.stashed)

    def _give_beside_its_source(self, value: int) -> bool:
        """Has a kernel that reads an array write its replacement, as for `MultiSteps`' sum. XLA would copy it first."""
        region = self.readers.get(self.replaces.get(value))
        if region is None or not self._is_inside(region, value) or self._time(value) > self.last[region]:
            return False
        self._give(region, self.last[region], value)
        return True

    def _time(self, value: int) -> Time:
        return self.regions.times[self.graph.producers[value]]

    def _provide(self, value: int) -> None:
        """Arranges for XLA to hold `value`."""
        if (node := self.graph.producer(value)) is None:
            return
        regions, source = self.regions, node.inputs[0] if node.name in REDUCTIONS else value
        region = regions.of(source) if source in regions.coded else regions.lone.get(source)
        if source in regions.lone:  # A kernel that computes it anyway saves a pass.
            users = (
                key[0] for key, kernel in self.kernels.items() if key[1] == self._time(source) and source in kernel.ops
            )
            region = next(users, region)
        if region is not None and (regions.terms(node, region) or value in regions.coded):
            self._give(region, self._time(source), value)
        else:
            self._leave_to_xla(self.graph.producers[value])

    def _leave_to_xla(self, position: int) -> None:
        self.in_xla.add(position)
        self.wanted += self.graph.nodes[position].inputs

    def _give(self, region: int, time: Time, value: int) -> None:
        """Makes `value` an output of the region's launch at `time`."""
        kernel, node = self.kernels[region, time], self.graph.nodes[self.graph.producers[value]]
        if port := self.regions.terms(node, region):
            reduced = self._compute(kernel, region, node.inputs[0])
            kernel.results[value] = (
                kernel.builder.op(node.name, [reduced]) if port.kind == Kind.BLOCK else reduced,
                port,
            )
        elif node.primitive in STORING:
            kernel.results[value] = self._compute(kernel, region, value), stored_port(node, value)
        else:
            kernel.results[value] = (
                self._compute(kernel, region, value),
                Port(Kind.ELEMENT, self.graph.avals[value].dtype),
            )

    def _compute(self, kernel: _Pass, region: int, value: int) -> int:
        self._translate(kernel, region, [self.graph.producers[value]])
        return kernel.ops[value]

    def _translate(self, kernel: _Pass, region: int, roots: list[int]) -> None:
        """Adds the nodes at `roots` to the kernel, with all the elementwise nodes that lead to them."""
        graph, cone = self.graph, set()
        while roots:
            node = graph.nodes[position := roots.pop()]
            if position not in cone and node.outputs[0] not in kernel.ops:
                cone.add(position)
                roots += [graph.producers[value] for value in self._computed_inputs(region, node)]
        for node in map(graph.nodes.__getitem__, sorted(cone)):
            computed = self._computed_inputs(region, node)
            args = [
                kernel.ops[value] if not port and value in computed else self._operand(kernel, region, value, port)
                for value, port in self._operands(node)
            ]
            kernel.ops.update(zip(node.outputs, kernel.builder.translate(graph, node, args), strict=True))

    def _computed_inputs(self, region: int, node: Node) -> list[int]:
        """Those that the region's kernel computes, and does not read."""
        free, fresh = [value for value, port in self._operands(node) if port is None], self.regions.fresh_inputs(node)
        return [value for value in free if value in fresh or self._is_inside(region, value)]

    def _operands(self, node: Node) -> list[tuple[int, Port | None]]:
        """Each input of `node`, with its port if it has to be read from memory."""
        fresh = self.regions.fresh_inputs(node)
        return [
            (value, None if value in fresh else port) for value, port in zip(node.inputs, _ports(node), strict=True)
        ]

    def _is_inside(self, region: int, value: int) -> bool:
        if value not in self.graph.producers or self.regions.is_encoded(value):
            return False
        if (source := self.regions.of(value)) is not None:
            return source == region
        is_whole = self.graph.avals[value].shape == self.regions.targets[region].layout.shape
        return is_whole and self.regions.elementwise[self.graph.producers[value]]

    def _operand(self, kernel: _Pass, region: int, value: int, port: Port | None) -> int:
        dtype = self.graph.avals[value].dtype
        if port is None and value in self.graph.hyperparameters:  # As a constant, each rate would need a new kernel.
            return kernel.builder.input(Port(Kind.SCALAR, dtype, shared=True), value)
        if port is None and value in self.graph.literals:
            return kernel.builder.constant(self.graph.literals[value], dtype)
        self.wanted.append(self.fetched.get(value, value))
        self.readers[value] = region
        layout = self.regions.targets[region].layout
        return kernel.builder.input(
            port or _input_port(self.graph.avals[value], layout, self.regions.in_kernels), value
        )

    def _launches(self) -> Iterable[tuple[Time, Launch]]:
        groups: dict[tuple[Any, ...], list[Member]] = collections.defaultdict(list)
        for (region, time), kernel in self.kernels.items():
            (layout, implementation), is_last = self.regions.targets[region], time == self.last.get(region)
            results = [(*result, self.replaces.get(v) if is_last else None) for v, result in kernel.results.items()]
            program, inputs = kernel.builder.finish(layout.block, results)
            # Offloaded leaves go one at a time, to bound what the device holds.
            is_alone = layout.size >= SMALL or not self.fetched.keys().isdisjoint(inputs)
            member = Member(layout, tuple(inputs), tuple(kernel.results))
            shared = tuple(map(self.graph.hyperparameters.get, inputs))
            groups[time, program, implementation, region if is_alone else shared].append(member)
        for (time, program, implementation, _), members in groups.items():
            for first in range(0, len(members), GROUP):
                yield (
                    time,
                    Launch(
                        program,
                        implementation,
                        tuple(members[first : first + GROUP]),
                        self._is_wide(program, members[0]),
                    ),
                )

    def _is_wide(self, program: Program, member: Member) -> bool:
        layout, avals = member.layout, self.graph.avals
        if not self.regions.in_pieces or layout.size < SMALL:
            return False
        pairs = zip(program.inputs + program.outputs, member.inputs + member.outputs)
        return any(not port.rows and 1 < avals[value].size != math.prod(port.shape(layout)) for port, value in pairs)


def _input_port(aval: ShapedArray, layout: Layout, has_rows: bool) -> Port:
    """The smallest port that an array can be broadcast to."""
    if aval.size == 1:
        return Port(Kind.SCALAR, aval.dtype)
    if aval.size < layout.size and math.prod(aval.shape[-layout.axes :]) == 1:
        return Port(Kind.BLOCK, aval.dtype)
    is_one_row = aval.size < layout.size and layout.leading and math.prod(aval.shape[: -layout.axes]) == 1
    return Port(Kind.ELEMENT, aval.dtype, rows="same" if has_rows and is_one_row else "")


def _ports(node: Node) -> list[Port | None]:
    """For each input of a marker that has a form of its own in memory, its port."""
    ports: list[Port | None] = [None] * len(node.inputs)
    if node.primitive is decode_p:
        ports[:] = stored_ports(node.params["codec"])
    if node.primitive in (encode_p, lost_p, noise_p):
        ports[2] = Port(Kind.SCALAR, jax.numpy.dtype("uint32"))  # As a constant, the salt would split the kernels.
    if node.primitive in (encode_p, lost_p):
        count = len(node.params["codec"].formats)
        ports[3 + count :] = stored_ports(node.params["codec"])[count:]
    if node.primitive is keep_p:
        ports[1:] = [node.params["port"]] * 2
    return ports
