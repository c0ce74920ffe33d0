"""Metrics, stored predictions and the comparison of runs."""
