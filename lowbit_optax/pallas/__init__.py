"""The Pallas back ends: Mosaic GPU for NVIDIA cards, and a TPU kernel. Pallas is imported only when one is used."""

from ._run import check_support, interpret, run, run_tpu
from ._trial import run_checked

__all__ = ["check_support", "interpret", "run", "run_checked", "run_tpu"]
