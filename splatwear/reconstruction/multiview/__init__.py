"""Reconstruct a mesh from calibrated photos or rendered depth maps."""
