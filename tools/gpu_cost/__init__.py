"""Counts what each GPU kernel costs, without a GPU. docs/gpu-cost.md has the method."""
