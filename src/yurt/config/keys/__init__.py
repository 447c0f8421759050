"""The keys of yurt.yaml."""
