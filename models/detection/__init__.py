"""One file for each detector, and what they share."""
