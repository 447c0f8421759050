"""Reads recorded runs, for `yurt sizes replay`."""
