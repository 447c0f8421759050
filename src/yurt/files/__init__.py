"""A workspace's files: patterns, contents, undoing and transfer."""
