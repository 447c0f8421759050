"""Carries files to another machine, and back."""
