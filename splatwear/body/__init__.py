"""Parametric body models (Anny and SMPL-X) with a common interface and skeleton."""
