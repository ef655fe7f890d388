"""Reconstruct an avatar from a mesh scan, a Gaussian splat file or calibrated photos."""
