"""Works out, for rows from before format 4, what they held only in sentences and names.

The patterns describe what released versions wrote, so they stay when a message is reworded.
"""

import re
import sqlite3

from yurt.model.reasons.reason import Reason, Why

# A table's first pattern that matches from the start of a sentence gives its kind.
_WAITS = {
    r"waits for its needs$": Why.NEEDS,
    r"waits its turn; max_parallel|max_parallel$": Why.MAX_PARALLEL,
    r"(waits for )?the lock ": Why.LOCK,
    r"(waits for )?the pool ": Why.POOL,
    r"waits for its files to be read$": Why.FILES,
    r"waits for [^;]*, which no job will free": Why.ROOM_NEVER_FREED,
    r"waits for .* is free.*other yurt processes hold": Why.ROOM_HELD_BY_OTHERS,
    r"waits (for room$|for .* is free|for .*one_per_node|behind|its turn)": Why.ROOM,
    r"waits for ": Why.SHORTAGE,
    r"": Why.RETRY,
}
_VERDICTS = {
    r"not retried: |was ended for memory, and cannot run again": Why.RETRY_UNSAFE,
    r"could not start: ": Why.NOT_RETRIED,
    r"(its heap was full; )?(\w+( \d+)?: )?retrying|runs again": Why.RETRY,
    r"(rule \d+: )?modifier '": Why.MODIFIER_FAILED,
    r"rule \d+: not retried$|.*(tries are spent$|is listed; add one)": Why.TRIES_SPENT,
    r".*has been tried; raise memory_max": Why.MEMORY_MAX,
    r".*(is all that there is|the capacity is)": Why.CAPACITY,
    r"": Why.NOT_RETRIED,
}
_SKIPS = {
    r"nothing before .* failed$": Why.NOTHING_FAILED,
    r"(?P<job>.*) failed$": Why.NEED_FAILED,
    r"": Why.REMOVED,
}
_STOPS = {
    r"its yurt process died$": Why.INTERRUPTED,
    r"the build ended before it$": Why.BUILD_ENDED,
    r"(?P<job>.*) failed, with --fail-fast$": Why.FAIL_FAST,
    r"": Why.CANCELLED,
}
_BY_STATUS = {
    "pending": _WAITS,
    "running": {"": Why.STARTUP},
    "succeeded": {"": Why.CACHED},
    "failed": _VERDICTS,
    "paused": _VERDICTS,
    "skipped": _SKIPS,
    "cancelled": _STOPS,
}

_STEPS = (
    """UPDATE jobs SET family = substr(name, 1, instr(name || '[', '[') - 1),
        placeholder = name GLOB '*] (late)'
        WHERE run IN (SELECT id FROM runs WHERE kind = 'run')""",
    "UPDATE jobs SET family = name WHERE family = ''",
    """UPDATE jobs SET reason_kind = kind_of(status, reason), reason_job = job_of(status, reason)
        WHERE reason != ''""",
    # A failure whose reason is not its last attempt's verdict came before an attempt.
    """UPDATE jobs SET reason_kind = 'cannot_start'
        WHERE status = 'failed' AND reason IS NOT (
            SELECT json_extract(record, '$.decision') FROM attempts WHERE job = jobs.id
            ORDER BY number DESC LIMIT 1
        )""",
    """UPDATE jobs
        SET turn = json_set(turn, '$.kind', kind_of('pending', json_extract(turn, '$.cause')))
        WHERE turn IS NOT NULL""",
    """UPDATE jobs SET last_wait = json_set(
            last_wait, '$.kind', kind_of('pending', json_extract(last_wait, '$.reason'))
        ) WHERE last_wait IS NOT NULL""",
    """UPDATE attempts SET record = json_set(
            record, '$.decision_kind', kind_of('failed', json_extract(record, '$.decision'))
        ) WHERE json_extract(record, '$.decision') IS NOT NULL""",
    """UPDATE attempts SET record = json_set(record, '$.interrupted', json('true'))
        WHERE json_extract(record, '$.detail') = 'its yurt process died'""",
)


def reason_from(status: str, text: str) -> Reason:
    """The reason that a released version meant by `text`, for a job with that status."""
    for pattern, kind in _BY_STATUS[status].items():
        if match := re.match(pattern, text, re.DOTALL):
            return Reason(kind, text, match.groupdict().get("job"))
    raise AssertionError("each table ends with a pattern that matches anything")


def fill_kinds_and_families(db: sqlite3.Connection) -> None:
    db.create_function("kind_of", 2, lambda status, text: reason_from(status, text).kind.value)
    db.create_function("job_of", 2, lambda status, text: reason_from(status, text).job)
    for step in _STEPS:
        db.execute(step)
