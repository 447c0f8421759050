"""cgroups, in both versions."""
