"""What `inspect` measures and shows."""
