"""Readers and writers of external file formats: meshes, splats, camera calibrations, motions, images and videos."""
