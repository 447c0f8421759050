"""What yurt remembers: SQLite, and log files beside it."""
