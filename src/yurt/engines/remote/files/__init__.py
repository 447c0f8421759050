"""Gets files to a task, and back."""
