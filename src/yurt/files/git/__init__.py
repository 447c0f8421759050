"""What yurt asks of git."""
