"""`yurt exec`: one command, with the caller's streams."""
