"""Jobs, workers, pools, resources, states and results, as plain values."""
