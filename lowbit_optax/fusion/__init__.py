"""From a traced update to block programs, and the XLA operations between them."""

from ._fuse import execute, fill, finish, fuse, trace
from ._graph import Graph, Node
from ._markers import Encoded, decode, encode, flat_index, move, noise
from ._schedule import Launch, Member, Memory, Schedule, schedule
from ._translate import is_elementwise

__all__ = [
    "Encoded",
    "Graph",
    "Launch",
    "Member",
    "Memory",
    "Node",
    "Schedule",
    "decode",
    "encode",
    "execute",
    "fill",
    "finish",
    "flat_index",
    "fuse",
    "is_elementwise",
    "move",
    "noise",
    "schedule",
    "trace",
]
