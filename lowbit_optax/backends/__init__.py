"""The back ends, which run block programs and know no optimizer and no format. Pallas's are in `pallas/`."""

from ._agreement import KernelError, check_agreement, is_out_of_memory

__all__ = ["KernelError", "check_agreement", "is_out_of_memory"]
