"""Renderers for Gaussians (differentiable, on the CPU or CUDA) and for textured meshes."""
