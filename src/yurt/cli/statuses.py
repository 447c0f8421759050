"""yurt's own exit statuses."""

FAILED, BAD_INPUT, BROKEN, INTERRUPTED = 1, 2, 3, 130
EXEC_FAILED = 125  # `exec` passes its command's status on, so its own must stand apart.
