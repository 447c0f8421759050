"""The programs that become steps, and how to read their command lines."""
