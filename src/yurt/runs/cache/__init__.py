"""Skips the jobs whose results are known."""
