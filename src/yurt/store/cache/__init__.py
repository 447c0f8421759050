"""What cached jobs made, and what each workspace remembers of them."""
