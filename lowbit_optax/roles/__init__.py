"""What each part of a foreign optimizer's state is for, as far as the trace of its update proves it."""

from ._reader import Reading, read
from ._roles import Role, find_roles

__all__ = ["Reading", "Role", "find_roles", "read"]
