"""Runs a step on torch's tensors: on the CPU by their addresses, on a GPU by Triton, or through DLPack."""
