"""Work that outlives its terminal: submitting it, the background process, and notices."""
