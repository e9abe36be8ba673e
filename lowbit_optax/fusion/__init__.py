"""From a traced update to block programs, and the XLA operations between them."""

from ._execute import Executor
from ._fuse import fuse, trace
from ._graph import Graph
from ._markers import (
    MARKERS,
    Encoded,
    cuts_blocks,
    decode,
    decode_p,
    encode,
    flat_index,
    index_p,
    lost,
    move,
    noise,
    straight_through,
)
from ._node import SMALL, Node, holds_loop
from ._part import run_part
from ._schedule import Launch, Member, Memory, Schedule, schedule
from ._translate import ProgramBuilder, is_elementwise
from ._widen import in_float32

__all__ = [
    "MARKERS",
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
    "cuts_blocks",
    "decode",
    "decode_p",
    "encode",
    "flat_index",
    "fuse",
    "holds_loop",
    "in_float32",
    "index_p",
    "is_elementwise",
    "lost",
    "move",
    "noise",
    "run_part",
    "schedule",
    "straight_through",
    "trace",
]
