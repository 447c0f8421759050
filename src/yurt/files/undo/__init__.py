"""Puts a job's outputs back as they were."""
