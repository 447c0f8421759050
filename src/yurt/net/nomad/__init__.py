"""Nomad's API."""
