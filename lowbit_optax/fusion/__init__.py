"""From a traced update to block programs, and the XLA operations between them."""

from ._fuse import execute, fuse, is_computed, is_fusing, trace
from ._graph import Graph, Node
from ._markers import Encoded, decode, encode, flat_index, move, noise
from ._schedule import Launch, Member, Schedule, schedule
from ._translate import is_elementwise

__all__ = [
    "Encoded",
    "Graph",
    "Launch",
    "Member",
    "Node",
    "Schedule",
    "decode",
    "encode",
    "execute",
    "flat_index",
    "fuse",
    "is_computed",
    "is_elementwise",
    "is_fusing",
    "move",
    "noise",
    "schedule",
    "trace",
]
