"""From a garment photo to a 3D garment on a body: segmentation, pattern parsing and texture mapping."""
