"""What a job waits for before it asks for room. `room.py` and `startup.py` have the later waits."""

from collections.abc import Sequence

from yurt.model.reasons.reason import Reason, Why

NEEDS = Reason(Why.NEEDS, "waits for its needs")
FILES = Reason(Why.FILES, "waits for its files to be read")
RETRY = Reason(Why.RETRY, "waits to be retried")
ROOM = Reason(Why.ROOM, "waits for room")


def max_parallel(most: int) -> Reason:
    return Reason(Why.MAX_PARALLEL, f"waits its turn; max_parallel is {most}")


def locks(names: Sequence[str]) -> Reason:
    return Reason(Why.LOCK, f"waits for the lock {', '.join(names)}")


def lock_held(name: str, holder: str) -> Reason:
    return Reason(Why.LOCK, f"waits for the lock {name}; {holder} holds it", subject=name)


def queue(after: Sequence[int]) -> Reason:
    runs = f", after run {' and '.join(map(str, after))}" if after else ""
    return Reason(Why.QUEUE, f"waits in the queue{runs}")


def outputs_held(path: str, job: str, run: int) -> Reason:
    text = f"waits for {job} of run {run}, which has the output {path} too"
    return Reason(Why.OUTPUTS, text, subject=path)


def pools(names: Sequence[str]) -> Reason:
    return Reason(Why.POOL, f"waits for the pool {', '.join(names)}")


def shortage(of: str) -> Reason:
    return Reason(Why.SHORTAGE, f"waits for {of}")


# What held a job up, once it has passed. These are the `turn` of its result.


def turn_after(job: str) -> Reason:
    return Reason(Why.MAX_PARALLEL, "max_parallel", job=job)


def turn_for_lock(name: str, *, job: str | None = None, outsider: str | None = None) -> Reason:
    """The last holder was a `job` of the same run, or an `outsider`."""
    held = f", which {outsider} held" if outsider else ""
    return Reason(Why.LOCK, f"the lock {name}{held}", job=job)


def turn_for_pools(names: Sequence[str]) -> Reason:
    return Reason(Why.POOL, f"the pool {', '.join(names)}")


def turn_for_outputs(path: str, run: int) -> Reason:
    return Reason(Why.OUTPUTS, f"the output {path}, which run {run} held")
