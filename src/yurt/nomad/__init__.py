"""The client for Nomad's API, shared by the engine and the autoscaler."""
