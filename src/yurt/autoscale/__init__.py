"""Measures, asks the policy, and applies: for plain Nomad groups and for pools alike."""
