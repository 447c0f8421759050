"""`yurt run`: the jobs of a file."""
