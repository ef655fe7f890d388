"""Fit a parametric body model to a scan."""
