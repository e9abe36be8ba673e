"""From a traced update to block programs, and the XLA operations between them."""

from ._execute import Executor
from ._fuse import fuse, trace
from ._graph import Graph, Node
from ._markers import Encoded, decode, encode, flat_index, move, noise, straight_through
from ._regions import SMALL
from ._schedule import Launch, Member, Memory, Schedule, schedule
from ._translate import ProgramBuilder, is_elementwise
from ._widen import in_float32

__all__ = [
    "SMALL",
    "Encoded",
    "Executor",
    "Graph",
    "Launch",
    "Member",
    "Memory",
    "Node",
    "ProgramBuilder",
    "Schedule",
    "decode",
    "encode",
    "flat_index",
    "fuse",
    "in_float32",
    "is_elementwise",
    "move",
    "noise",
    "schedule",
    "straight_through",
    "trace",
]
