"""This machine's graphics cards, and who uses them. NVML is loaded only for a job that asks."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from yurt.base import procfs
from yurt.model.resources import GPU, WHOLE_CARD, Resources
from yurt.model.starting import SHARE_VARIABLE
from yurt.model.worker import VISIBLE_CARDS
from yurt.policy.capacity.accounts import Account, Claim, Grant, grants_of
from yurt.policy.capacity.cards import taken_of_each

VARIABLE = "YURT_CAPACITY_GPU"
FRESH_SECONDS = 0.5
_IN_USE = 0.1  # Of a card's memory. A desktop takes less, and a container hides other processes.

_log = logging.getLogger(__name__)


class Use(NamedTuple):
    pids: list[int]
    memory_share: float


class Cards:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._named, self._visible = env.get(VARIABLE), env.get(VISIBLE_CARDS)
        self._uses: dict[str, Use] = {}
        self._read_at = -FRESH_SECONDS

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """The cards to hand out: those that are named or found, as far as the caller sees them."""
        found = list(self._handles)
        ids = found if self._named is None else [_meant(it, found) for it in _items(self._named)]
        if self._visible is not None:
            visible = {_meant(item, found or ids) for item in _items(self._visible)}
            ids = [card for card in ids if card in visible]
        return tuple(dict.fromkeys(ids))

    def taken_by_strangers(self, accounts: Sequence[Account]) -> dict[str, Grant]:
        """A grant for the rest of each card on which a program runs that is no yurt's job."""
        taken, found = taken_of_each(grants_of(accounts)), {}
        for card, use in self._present_uses().items():
            holders = {it.user for it in accounts if taken_of_each(it.grants.values())[card]}
            is_used = use.pids or use.memory_share > _IN_USE
            if any(_is_stranger(pid, holders) for pid in use.pids) if holders else is_used:
                rest = Resources(counts={GPU: max(0, WHOLE_CARD - taken[card])})
                found[f"another program on {card}"] = Grant(Claim(rest, cards=(card,)), 0.0)
        return found

    def _present_uses(self) -> dict[str, Use]:
        if self._handles and time.monotonic() - self._read_at >= FRESH_SECONDS:
            import pynvml

            self._uses, self._read_at = {}, time.monotonic()
            for card in self._handles.keys() & self.ids:
                pids, share = [], 0.0
                with suppress(pynvml.NVMLError):  # Some cards tell neither.
                    running = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handles[card])
                    pids = [process.pid for process in running]
                    memory = pynvml.nvmlDeviceGetMemoryInfo(self._handles[card])
                    share = memory.used / memory.total
                self._uses[card] = Use(pids, share)
        return self._uses

    @cached_property
    def _handles(self) -> dict[str, Any]:
        """By UUID, in the order of the PCI bus."""
        import pynvml

        handles = {}
        try:
            pynvml.nvmlInit()
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError):  # A card may have fallen off the bus.
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    handles[pynvml.nvmlDeviceGetUUID(handle)] = handle
        except pynvml.NVMLError as error:
            _log.debug("NVML finds no card: %s", error)
        return handles


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _meant(item: str, cards: Sequence[str]) -> str:
    """As CUDA does, take a card by its index, or by the start of its UUID."""
    if item in cards:
        return item
    if item.isdecimal() and int(item) < len(cards):
        return cards[int(item)]
    return next((card for card in cards if card.startswith(item)), item)


def _is_stranger(pid: int, holders: set[int | None]) -> bool:
    """`holders` are the users whose jobs have a part of the card; None stands for this one."""
    try:
        return SHARE_VARIABLE not in procfs.environment_of(pid)
    except PermissionError:
        with suppress(OSError):
            # A container's process may be root's, whoever started it.
            return os.stat(f"/proc/{pid}").st_uid not in {0, os.geteuid(), *holders}
    except OSError:
        pass  # It has ended, or is in another PID namespace.
    return False
