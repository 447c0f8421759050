"""yurt.yaml and flags, turned into frozen, typed values."""
