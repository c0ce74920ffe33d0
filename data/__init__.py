"""Files to batches: sources, decoding, the cache, splits, samplers and augmentation."""
