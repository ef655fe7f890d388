"""IDM-VTON, implemented with diffusers' standard classes."""
