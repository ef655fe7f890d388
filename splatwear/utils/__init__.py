"""Errors, file output, caching, logging, devices and process ranks, shared by every layer."""
