"""How much memory a job or a step gets."""
