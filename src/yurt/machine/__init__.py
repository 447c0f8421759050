"""This machine: its cgroups, its systemd, and the ledger of who holds what."""
