"""Catches a build's programs as they start, in a way that the build cannot see."""
