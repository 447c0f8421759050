"""Which job may start, and what follows a failure."""
