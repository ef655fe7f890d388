"""Lightning datamodules, which write training data as WebDataset shards and stream it."""
