"""Learns sizes, gives them to workers, and advises on them."""
