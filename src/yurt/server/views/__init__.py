"""What the dashboard's pages and a run's report are drawn from."""
