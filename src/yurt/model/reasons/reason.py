"""A reason has a kind, which code may test, and a text, which only people read."""

from enum import StrEnum, auto

from msgspec import Struct


class Why(StrEnum):
    """The kinds of reason. They are stored and given in JSON, so none may be renamed."""

    # What a job waits for.
    QUEUE = auto()  # Its run has yet to begin.
    NEEDS = auto()
    MAX_PARALLEL = auto()
    LOCK = auto()
    OUTPUTS = auto()  # Another run is writing them.
    FILES = auto()
    POOL = auto()
    GATE = auto()  # One that has no kind of its own.
    ROOM = auto()
    ROOM_HELD_BY_OTHERS = auto()
    ROOM_NEVER_FREED = auto()
    SHORTAGE = auto()
    NODE = auto()
    STARTUP = auto()
    MEMORY = auto()  # A running job is held.
    FINISHING = auto()

    # The verdict on a failed attempt.
    RETRY = auto()
    NOT_RETRIED = auto()
    RETRY_UNSAFE = auto()
    TRIES_SPENT = auto()
    MEMORY_MAX = auto()
    CAPACITY = auto()
    MODIFIER_FAILED = auto()

    # Why a job ended without a verdict.
    CACHED = auto()
    CANNOT_START = auto()
    NEED_FAILED = auto()
    NOTHING_FAILED = auto()
    CANCELLED = auto()
    FAIL_FAST = auto()
    BUILD_ENDED = auto()
    INTERRUPTED = auto()
    REMOVED = auto()


#: The waits in yurt's own queue. A job goes from one to another without losing its place.
ROOM_WAITS = frozenset({Why.ROOM, Why.ROOM_HELD_BY_OTHERS, Why.ROOM_NEVER_FREED, Why.SHORTAGE})


class Reason(Struct, frozen=True, gc=False):
    kind: Why
    text: str
    job: str | None = None  # Another job of the run: the one that failed, or that went before.
    # The store keeps neither of these two.
    subject: str = ""  # What a wait is for, such as a lock's name.
    brief: str = ""  # The text without the figures that change, if it has any.

    def __str__(self) -> str:
        return self.text
