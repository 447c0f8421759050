"""Who gets a share of one machine, and who gives way."""
