"""One Nomad task, and the scripts that run in it."""
