"""A stored model as one file that runs without Podium."""
