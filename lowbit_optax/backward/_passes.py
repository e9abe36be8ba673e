"""Decides in which backward pass each value of the optimizer's graph is computed.

A gradient is at hand only for a moment: a stacked one a layer at a time in its loop, and any other by itself. So each
loop and each other gradient is a *site*. What needs one site's gradients alone is computed there. A small result, such
as a norm, can be kept, and a site that then needs it together with other sites' results needs another pass.
"""

import collections
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from .. import fusion
from ..fusion import Graph, Node
from ._gradients import Stacked
from ._layers import REDUCTIONS, output_axis

_SMALL_SHARE = 1 / 16  # of a gradient


class Home(NamedTuple):
    """Where a value that depends on gradients can be computed.

    Attributes:
        site: The number of a loop, or a key for a gradient that is in none.
        axis: In a loop, the axis of its layers.
        turn: The first backward pass in which it can be known.
        gradients: Those that it is made of.
    """

    site: Hashable
    axis: int | None
    turn: int
    gradients: frozenset[int]


class Passes:
    """The plan for `graph`, whose inputs include `gradients`.

    Attributes:
        held: The gradients that are kept whole from the first pass on, and why.
        homes: Of the values that depend on the others.
        totals: The values that are reductions over a loop's layers.
        work: For each pass, by site, the values to compute there.
    """

    def __init__(self, graph: Graph, gradients: Mapping[int, Stacked | None], held: Mapping[int, str]) -> None:
        self.graph, self.held = graph, dict(held)
        effects = [position for position, node in enumerate(graph.nodes) if node.effectful]
        nodes = [graph.nodes[position] for position in graph.needed(graph.outputs, (), effects)]
        self._outputs = set(graph.outputs)
        count = None
        while count != len(self.held):
            count = len(self.held)
            self._start(gradients)
            for node in nodes:
                self._visit(node)
        self.work = self._divide()

    def _start(self, gradients: Mapping[int, Stacked | None]) -> None:
        self.homes = {
            value: Home(stacked.loop if stacked else (value,), stacked.axis if stacked else None, 0, frozenset([value]))
            for value, stacked in gradients.items()
            if value not in self.held
        }
        self.totals: set[int] = set()
        self._ready = dict.fromkeys(self.held, 1)  # The first pass before which each value with no home is known.
        self._kept: dict[int, Home] = {}

    def _visit(self, node: Node) -> None:
        homes = {value: self.homes[value] for value in node.inputs if value in self.homes}
        if node.primitive is fusion.decode_p and self._outputs >= homes.keys():  # An accumulator is kept anyway.
            self._leave(node, homes)
            return
        turn = max((homes[x].turn if x in homes else self._ready.get(x, 0) for x in node.inputs), default=0)
        sites = {home.site for home in homes.values()}
        are_summaries = all(self._is_small(value, home) and home.turn < turn for value, home in homes.items())
        only_waits = are_summaries and node.primitive not in fusion.MARKERS
        if len(sites) != 1 or only_waits or node.effectful:
            self._leave(node, homes)
            return
        home = Home(sites.pop(), None, turn, frozenset().union(*(home.gradients for home in homes.values())))
        axes = {value: home.axis for value, home in homes.items()}
        if None in axes.values():
            self.homes.update(dict.fromkeys(node.outputs, home))
        elif (axis := output_axis(self.graph, node, axes)) is not None:
            self.homes.update(dict.fromkeys(node.outputs, home._replace(axis=axis)))
        elif node.name in REDUCTIONS and len(node.params["axes"]) > 1:
            self.totals.update(node.outputs)
            self._keep(node.outputs[0], home)
        else:
            self._leave(node, homes)

    def _leave(self, node: Node, homes: Mapping[int, Home]) -> None:
        """Has `node` computed outside any site, from inputs that are kept for it."""
        for value, home in homes.items():
            if self._is_small(value, home) or value in self._outputs:
                self._keep(value, home)
            else:
                self.held |= dict.fromkeys(home.gradients, _reason(node, homes))
        ready = max((self._ready.get(value, 0) for value in node.inputs), default=0)
        self._ready.update(dict.fromkeys(node.outputs, ready))

    def _keep(self, value: int, home: Home) -> None:
        self._kept[value], self._ready[value] = home, home.turn + 1

    def _is_small(self, value: int, home: Home) -> bool:
        greatest = max(self.graph.avals[gradient].size for gradient in home.gradients)
        return self.graph.avals[value].size <= max(greatest * _SMALL_SHARE, 1)

    def _divide(self) -> list[dict[Hashable, list[int]]]:
        results = {value: self.homes[value] for value in self.graph.outputs if value in self.homes}
        last: dict[Hashable, int] = collections.defaultdict(int)
        for home in (*self._kept.values(), *results.values()):
            last[home.site] = max(last[home.site], home.turn)
        # Nothing is overwritten until its site's last pass, as that may read it.
        turns = {value: home._replace(turn=last[home.site]) for value, home in results.items()} | self._kept
        work: list[dict[Hashable, list[int]]] = [{} for _ in range(1 + max(last.values(), default=0))]
        for value, home in turns.items():
            work[home.turn].setdefault(home.site, []).append(value)
        return work


def _reason(node: Node, homes: Mapping[int, Home]) -> str:
    if len({home.site for home in homes.values()}) > 1:
        return f"the optimizer's `{node.name}` takes it together with other gradients"
    if node.primitive in fusion.MARKERS:
        return "the blocks of its state run across its layers"
    return f"the optimizer's `{node.name}` takes all its layers at once"
