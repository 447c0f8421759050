"""The cluster's nodes, and what a worker asks of them."""
