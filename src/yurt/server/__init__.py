"""What `yurt serve` runs."""
