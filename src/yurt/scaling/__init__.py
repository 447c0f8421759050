"""Scales pools and Nomad groups with their load."""
