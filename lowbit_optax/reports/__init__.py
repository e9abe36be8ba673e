"""What a state costs, and which formats to give it."""

from ._advise import Advice, advise
from ._summary import REASONS, Row, Summary, summary

__all__ = ["REASONS", "Advice", "Row", "Summary", "advise", "summary"]
