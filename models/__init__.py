"""Networks: the table of architectures, their weights, heads, detectors and export."""
