"""Network definitions, their weight files and the registry of pretrained models."""
