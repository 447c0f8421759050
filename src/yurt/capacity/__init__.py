"""Who holds what on this machine, and the sizes that are learned and advised."""
