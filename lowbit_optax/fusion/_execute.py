"""Runs a schedule. Arrays are JAX's here; a subclass may keep them anywhere, and so run on another library's."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..blocks import REDUCTIONS, Layout, Leaf, Port
from ..dispatch import launch, launch_wide
from ._graph import Graph
from ._markers import IN_XLA, decode_p
from ._node import Node
from ._schedule import Launch, Member, Memory, Schedule, schedule


class Executor:
    """Takes a schedule's steps in order. `compute`, `fill` and `launch` do the work, and are what subclasses replace.

    Attributes:
        values: The array, or what stands for it, of each of the graph's values so far.
    """

    def __init__(self, graph: Graph, plan: Schedule, arrays: Sequence[Any]) -> None:
        """`arrays` has the graph's inputs, then what it captured."""
        self.graph, self.plan = graph, plan
        self.values = {**graph.literals, **dict(zip((*graph.inputs, *graph.captured), arrays, strict=True))}
        self._reads = collections.Counter([*graph.outputs, *(value for step in plan.steps for value in _inputs(step))])
        self._positions = {value: position for position, value in enumerate(graph.outputs)}
        # The last two launches that used host memory. One is written back while the next is fetched.
        self._recent: collections.deque[Sequence[int]] = collections.deque(maxlen=2)

    def run(self) -> list[Any]:
        """The graph's outputs."""
        for step in self.plan.steps:
            if isinstance(step, Node):
                self.values.update(zip(step.outputs, self.compute(step, [self.values[x] for x in step.inputs])))
            else:
                self._launch_with_moves(step)
            self._reads.subtract(_inputs(step))
        return [self.values[value] for value in self.graph.outputs]

    def compute(self, node: Node, args: Sequence[Any]) -> Sequence[Any]:
        """The outputs of a node that no launch holds."""
        marker = IN_XLA.get(node.primitive)
        return marker(*args, **node.params) if marker else node.bind(args)

    def fill(self, port: Port, layout: Layout, array: Any) -> Any:
        """A kernel's operand from a member's input, which may have yet to be broadcast."""
        shape = port.shape(layout)
        return array if np.size(array) == math.prod(shape) else jnp.broadcast_to(array, shape)

    def launch(self, step: Launch, leaves: Sequence[Leaf]) -> Sequence[Sequence[Any]]:
        """Each leaf's outputs."""
        wanted = [[self.graph.avals[value] for value in member.outputs] for member in step.members]
        after = [self.values[value] for value in step.after]
        return launch(step.program, leaves, wanted, step.implementation, after, self._weights)

    @functools.cached_property
    def _weights(self) -> int:
        return sum(node.params["layout"].size for node in self.graph.nodes if node.primitive is decode_p)

    def overwritable(self, step: Launch, member: Member, output: int) -> int | None:
        """The position of the graph's input that a launch's output replaces, if nothing else will read that input."""
        value = member.outputs[output]
        if value not in self._positions or self._reduction(value):
            return None
        old = self.graph.inputs[self._positions[value]]
        is_aliased = old in member.inputs and (member.inputs.index(old), output) in step.program.aliases
        return self._positions[value] if self._reads[old] == is_aliased else None

    def _launch_with_moves(self, step: Launch) -> None:
        plan, values, recent = self.plan, self.values, self._recent
        fetched = [value for value in _inputs(step) if value in plan.fetched]
        on_host = [values[plan.fetched[value]] for value in fetched]
        if fetched and len(recent) == 2:
            on_host, done = lax.optimization_barrier((on_host, [values[value] for value in recent[0]]))
            values.update(zip(recent[0], done))
        on_device = {value: jax.device_put(x, jax.memory.Space.Device) for value, x in zip(fetched, on_host)}
        results = self._launch(step, collections.ChainMap(on_device, values))
        stashed = {
            plan.stashed[v]: jax.device_put(x, jax.memory.Space.Host) for v, x in results.items() if v in plan.stashed
        }
        values.update(results | stashed)
        if fetched:
            recent.append(list(stashed or results))

    def _launch(self, step: Launch, values: Mapping[int, Any]) -> dict[int, Any]:
        if step.wide:
            return self._launch_wide(step, values)
        leaves = [
            Leaf(layout, [self.fill(port, layout, values[value]) for port, value in zip(step.program.inputs, inputs)])
            for layout, inputs, _ in step.members
        ]
        return {
            value: self._finish(value, array)
            for member, arrays in zip(step.members, self.launch(step, leaves))
            for value, array in zip(member.outputs, arrays)
        }

    def _launch_wide(self, step: Launch, values: Mapping[int, Any]) -> dict[int, Any]:
        ((layout, inputs, outputs),) = step.members
        nodes = {number: node for number, value in enumerate(outputs) if (node := self._reduction(value))}
        reductions = {number: (node.name, tuple(node.params["axes"])) for number, node in nodes.items()}
        leaf, wanted = Leaf(layout, [values[value] for value in inputs]), [self.graph.avals[value] for value in outputs]
        after = [self.values[value] for value in step.after]
        return dict(zip(outputs, launch_wide(step.program, leaf, wanted, reductions, step.implementation, after)))

    def _finish(self, value: int, output: Any) -> Any:
        """A member's output from the kernel's, which for a reduction holds terms that have yet to be reduced."""
        if node := self._reduction(value):
            return self.compute(node, [output])[0]
        return output.reshape(self.graph.avals[value].shape)  # Inside shard_map a shard may pack along another axis.

    def _reduction(self, value: int) -> Node | None:
        node = self.graph.producer(value)
        return node if node and node.name in REDUCTIONS else None


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def run_graph(
    graph: Graph, memory: Memory, arrays: Sequence[jax.Array], numbers: Sequence[jax.Array | np.generic]
) -> list[jax.Array]:
    """The graph's outputs, from its inputs and what it captured."""
    executor = Executor(graph, schedule(graph, memory), arrays)
    # Equal graphs share this trace, so it must not hold the first one's hyperparameters.
    executor.values.update({value: numbers[position] for value, position in graph.hyperparameters.items()})
    return executor.run()


def _inputs(step: Node | Launch) -> Iterable[int]:
    return step.inputs if isinstance(step, Node) else [value for member in step.members for value in member.inputs]
