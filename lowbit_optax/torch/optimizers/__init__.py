"""The optimizer classes."""
