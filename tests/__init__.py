"""Splatwear's test suite."""
