"""Which members a pool starts and stops."""
