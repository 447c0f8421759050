"""Captures what a command prints and replays what it reads, so that it can run again."""
