"""Serves the builds of CI systems."""
