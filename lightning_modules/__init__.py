"""Thin wrappers that train the networks."""
