"""Decides, from how a leaf's arrays are split, which device works on which blocks and what has to travel."""

from collections.abc import Sequence
from typing import NamedTuple

from ..blocks import Kind, Layout, Port, Program
from .splits import Split, Ways, by_rows, fit, mesh_axes, shards, uncut


class Route(NamedTuple):
    """How one leaf is run on a mesh.

    Attributes:
        home: The split of the arrays that travel, which cuts through blocks. It is `work` if none do.
        work: The split of those that stay, into whole blocks. If no axis divides among the devices that cut blocks, it
            lacks their mesh axes, and they share out the rows of each piece.
        ports: Which of the two each input and then each output has, or () for a scalar.
    """

    home: Split
    work: Split
    ports: tuple[Split, ...]


def find_route(program: Program, layout: Layout, found: Sequence[Split], ways: Ways) -> Route:
    """`found` has the present split of each input and then each output. XLA moves those that the route changes."""
    ports = program.inputs + program.outputs
    splits = [fit(layout.shape, split, ways) for port, split in zip(ports, found) if port.kind == Kind.ELEMENT]
    whole = [split for split in splits if not program.blockwise or uncut(layout, split, ways) == split]
    home = work = max(splits, key=lambda split: (shards(split, ways), split not in whole))
    if home not in whole:
        offers = [*found, by_rows(layout, home, ways)]
        work = next((split for split in offers if _is_by_rows(layout, split, home, ways)), uncut(layout, home, ways))
        home = home if layout.leading else work  # A vector has no rows to share out.

    def choose(port: Port, split: Split) -> Split:
        if port.kind == Kind.SCALAR:
            return ()
        travels = port.kind == Kind.ELEMENT and split != work and fit(port.shape(layout), home, ways) == home
        return home if travels else work

    chosen = list(map(choose, ports, found))
    for source, output in program.aliases:
        chosen[len(program.inputs) + output] = chosen[source]
    return Route(home, work, tuple(chosen))


def _is_by_rows(layout: Layout, split: Split, home: Split, ways: Ways) -> bool:
    """Whether `split` is `home` with all the mesh axes that cut blocks, and perhaps more, moved to leading axes."""
    first = len(layout.leading)
    prefixes = [*zip(home[:first], split[:first]), *zip(split[first:], home[first:])]
    return (
        sorted(mesh_axes(split)) == sorted(mesh_axes(home))
        and all(longer[: len(shorter)] == shorter for shorter, longer in prefixes)
        and split == uncut(layout, fit(layout.shape, split, ways), ways)
    )
