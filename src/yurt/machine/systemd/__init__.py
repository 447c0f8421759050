"""systemd's units and scopes."""
