"""Custom CPU kernels and precision helpers for the networks."""
