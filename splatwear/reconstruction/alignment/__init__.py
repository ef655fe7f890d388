"""Clean a scan and transform it into the world frame."""
