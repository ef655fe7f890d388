"""Procedurally generated, clothed subjects with ground-truth part labels, skinning weights and body parameters.

Geometry is built in the rest pose and then skinned. Garment and hair styles are defined in *template coordinates*:
positions on the body model's mean shape, in meters, with +X to the subject's left, Y up, +Z forward and y = 0 near
the hips. One style therefore fits every body shape.
"""
