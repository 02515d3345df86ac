"""Layers own their parameters, and can be applied any number of times."""
