"""Jobs in, endings out: admission, attempts, retries and the transaction."""
