"""The dense detector: its network, its loss, and how it is sized, trained and run."""
