"""Podium: fine-tune an image model on your own files."""
