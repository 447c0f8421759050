"""Drives a graph of jobs to its end."""
