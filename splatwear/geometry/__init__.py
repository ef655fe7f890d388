"""Geometry processing: cameras, meshes, signed distance fields, skinning and UV unwrapping."""
