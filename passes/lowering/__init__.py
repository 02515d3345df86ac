"""Lowering: rewrites an optimised graph into the ops that kernels are generated from."""
