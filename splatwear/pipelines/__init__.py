"""The Python API behind the commands: one module per command, named as in `splatwear.cli`."""
