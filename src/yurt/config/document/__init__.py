"""YAML as a tree of nodes that know their place, and the kinds of value."""
