"""Picks a back end, once, and runs it on each shard."""

from . import splits
from ._factors import factored, on_factored_meshes, out_of_order
from ._launch import STRAIGHT_THROUGH, is_on_one_cpu, launch
from ._meshes import without_explicit_axes
from ._platforms import Implementation, run_on_one_device
from ._wide import launch_wide

__all__ = [
    "STRAIGHT_THROUGH",
    "Implementation",
    "factored",
    "is_on_one_cpu",
    "launch",
    "launch_wide",
    "on_factored_meshes",
    "out_of_order",
    "run_on_one_device",
    "splits",
    "without_explicit_axes",
]
