"""How many members a pool or a group should have."""
