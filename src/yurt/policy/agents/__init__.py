"""Which CI agents to start and to retire."""
