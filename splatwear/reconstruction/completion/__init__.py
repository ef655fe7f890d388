"""Cutting a fused scan where its limbs touch, and completing the surface that was never seen."""
