"""Gaussians that reproduce the appearance of a scan or of photos."""
