"""HTTP, and the clients of Nomad, Consul and Prometheus."""
