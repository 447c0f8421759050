"""The dashboard: pages made on the server, which load nothing from anywhere else."""
