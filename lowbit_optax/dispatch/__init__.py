"""Picks a back end, once, and runs it on each shard."""

from ._launch import STRAIGHT_THROUGH, is_on_one_cpu, launch
from ._platforms import Implementation, run_on_one_device
from ._shards import split_of

__all__ = ["STRAIGHT_THROUGH", "Implementation", "is_on_one_cpu", "launch", "run_on_one_device", "split_of"]
