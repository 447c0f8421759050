"""Keeps the members of pools running."""
