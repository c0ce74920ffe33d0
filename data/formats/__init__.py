"""Readers of users' folders, tables and annotations, and the writer of submissions."""
