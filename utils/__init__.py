"""Shared parts, one subject a file."""
