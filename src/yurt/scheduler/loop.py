"""The scheduler's loop. Each step is one transaction, and nothing acts on it until it is stored."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

from yurt.base.clock import SteadyClock
from yurt.base.errors import Say
from yurt.store.database import Locked
from yurt.store.store import Store

RETRY_SECONDS = 0.1
NOTICE_SECONDS = 3.0

Action = Callable[[], object]


class StepLoop:
    def __init__(
        self, store: Store, clock: SteadyClock, say: Say, *, may_give_up: Callable[[], bool]
    ) -> None:
        """`may_give_up` says whether to stop waiting for a store that stays locked."""
        self.clock = clock
        self.now = clock.now()  # When the latest step began. All that it stores has this time.
        self._store, self._say, self._may_give_up = store, say, may_give_up
        self._awake = asyncio.Event()
        self._actions = deque[Action]()
        self._after_commit: list[Action] = []
        self._crash: Exception | None = None

    @property
    def has_actions(self) -> bool:
        return bool(self._actions)

    def post(self, action: Action, *, wakes: bool = True) -> None:
        """Call it inside a transaction: the open one, or else the next."""
        self._actions.append(action)
        if wakes:
            self._awake.set()

    def after_commit(self, action: Action) -> None:
        self._after_commit.append(action)

    def wake(self) -> None:
        self._awake.set()

    def crash(self, error: Exception) -> None:
        """Have `step` raise an error from a callback, where nobody would hear of it."""
        self._crash = error
        self._awake.set()

    async def step(self, last: Action) -> None:
        """Wait to be woken; then call the posted actions, and `last`, in one transaction."""
        await self._awake.wait()
        if self._crash:
            raise self._crash
        await self.step_now(last)

    async def step_now(self, last: Action) -> None:
        with await self._transaction():
            self.now = self.clock.now()
            while self._actions:
                self._actions.popleft()()
            self._awake.clear()
            last()
        actions, self._after_commit = self._after_commit, []
        for action in actions:
            action()

    async def _transaction(self) -> AbstractContextManager[object]:
        """While another process keeps the lock, timeouts and signals must still be attended to."""
        began, has_said = self.clock.now(), False
        while True:
            try:
                return self._store.transaction(patience=0)
            except Locked as locked:
                if self.clock.now() - began > NOTICE_SECONDS and not has_said:
                    has_said = True
                    self._say(f"waiting for the store: {locked}")
                if has_said and self._may_give_up():
                    raise
            await asyncio.sleep(RETRY_SECONDS)
