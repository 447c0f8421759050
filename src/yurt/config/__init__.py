"""Reads yurt.yaml and flags into the model."""
