"""The command line, and all terminal output."""
