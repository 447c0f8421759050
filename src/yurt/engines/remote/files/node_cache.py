"""The pieces that a node keeps between runs, in a folder for each user."""

import hashlib
from collections import Counter

from yurt.store.tally import limit_from

TRIM_AFTER = 0.1  # Of the limit. To trim is to list the whole folder.


class NodeCache:
    def __init__(self, user: str) -> None:
        """Raises InputError."""
        self.key = hashlib.sha256(user.encode(errors="replace")).hexdigest()[:16]
        self.most_bytes = limit_from("YURT_NODE_CACHE_SIZE", "2GB")
        self._until_trim = Counter[str]()

    def is_due_for_trim(self, node: str, *, added: int) -> bool:
        """It is due after the first upload of a run, and then after each tenth of its size."""
        self._until_trim[node] -= added
        if is_due := self._until_trim[node] <= 0:
            self._until_trim[node] = int(TRIM_AFTER * self.most_bytes)
        return is_due
