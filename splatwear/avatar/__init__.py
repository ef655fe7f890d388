"""The avatar type, with its part labels, animation and file format."""
