"""Images with boxes, and region proposals."""
