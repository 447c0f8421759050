"""The last look at a pool's quorum, just before a member is signalled."""

import asyncio
from collections.abc import Sequence

from yurt.engines.members import Members

ANSWER_SECONDS = 2.0


class RollCall:
    """Asks the members that are to stay. Stops that ask at the same time share one call."""

    def __init__(self, members: Members, witnesses: Sequence[str], quorum: int) -> None:
        self._members, self._witnesses, self._quorum = members, witnesses, quorum
        self._call: asyncio.Task[bool] | None = None

    async def has_quorum(self) -> bool:
        if self._call is None or self._call.done():
            self._call = asyncio.create_task(self._count())
        return await asyncio.shield(self._call)

    async def _count(self) -> bool:
        asked = [asyncio.create_task(self._members.answers(name)) for name in self._witnesses]
        present = 0
        try:
            for answer in asyncio.as_completed(asked, timeout=ANSWER_SECONDS):
                present += await answer
                # Waiting for a silent node would only age the other answers.
                if present >= self._quorum:
                    return True
        except TimeoutError:
            pass
        finally:
            for task in asked:
                task.cancel()
        return False
