"""3D Gaussians, per-Gaussian offsets, and the binding of Gaussians to a deforming mesh."""
