"""Workers on a Nomad cluster."""
