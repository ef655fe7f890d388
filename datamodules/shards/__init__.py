"""WebDataset shards: writing, indexing, storage access and streaming."""
