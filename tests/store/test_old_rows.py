"""The kinds and families that format 4 gives to the rows of earlier releases."""

import json
from contextlib import closing

import pytest

from yurt.store import database
from yurt.store.old_rows import reason_from
from yurt.store.schema import MIGRATIONS
from yurt.store.store import Store

SENTENCES = {
    "pending": {
        "waits for its needs": "needs",
        "waits its turn; max_parallel is 2": "max_parallel",
        "waits for the lock db; a of run 3 holds it": "lock",
        "waits for the pool db, zk": "pool",
        "waits for its files to be read": "files",
        "waits for room": "room",
        "waits for 2 CPU; 1 is free": "room",
        "waits for a to end (one_per_node)": "room",
        "waits behind a job that is ahead of it": "room",
        "waits its turn; 200 jobs are submitted at a time": "room",
        "waits for 1 CPU; 0 is free, and other yurt processes hold 2: a (run 1) 2 CPU": "room_held_by_others",
        "waits for 1 GiB of memory, which no job will free; 0 MiB is free": "room_never_freed",
        "waits for open files": "shortage",
        "rule 2: retrying in 5 s": "retry",
    },
    "running": {"pulling debian:12": "startup"},
    "succeeded": {"taken from the cache": "cached"},
    "failed": {
        "not retried": "not_retried",
        "not retried: it was sent SIGTERM": "retry_unsafe",
        "was ended for memory, and cannot run again: it read its input": "retry_unsafe",
        "could not start: no such file": "not_retried",
        "retrying with 400 MiB for db": "retry",
        "its heap was full; retrying with 1 GiB": "retry",
        "runs again alone": "retry",
        "rule 1: modifier 'm' raised OSError: all 3 tries are spent": "modifier_failed",
        "rule 1: not retried": "tries_spent",
        "all 4 tries are spent": "tries_spent",
        "the cap of 1 GiB has been tried; raise memory_max (4 times memory by default)": "memory_max",
        "2 GiB is all that there is; it needs a larger machine or capacity": "capacity",
        "needs more than 1 GiB, even alone; the capacity is 1 GiB, of which": "capacity",
    },
    "skipped": {
        "a[n=1] failed": "need_failed",
        "nothing before a failed": "nothing_failed",
        "it is no longer part of the run": "removed",
    },
    "cancelled": {
        "the run was cancelled": "cancelled",
        "a failed, with --fail-fast": "fail_fast",
        "the build ended before it": "build_ended",
        "its yurt process died": "interrupted",
    },
}


@pytest.mark.parametrize("status", SENTENCES)
def test_each_released_sentence_has_its_kind(status):
    assert {text: reason_from(status, text).kind for text in SENTENCES[status]} == SENTENCES[status]


def test_the_migration_fills_every_place_that_held_a_sentence(tmp_path):
    record = {"memory_bytes": 1, "limit_bytes": 1, "cpu": 1, "started": "2026-01-01T00:00:00Z"}
    attempts = [
        (1, 1, record | {"number": 1, "outcome": "lost", "detail": "its yurt process died"}),
        (1, 2, record | {"number": 2, "outcome": "exit", "decision": "not retried"}),
    ]
    turn = {"cause": "the pool db", "after": None}
    wait = {"reason": "waits for the lock db", "until": "2026-01-01T00:00:00Z"}
    jobs = [
        (1, "m[n=[1]]", "failed", "not retried", json.dumps(turn), None),
        (1, "after", "skipped", "m[n=[1]] failed", None, None),
        (1, "env", "failed", "env_file: all tries are spent", None, None),
        (1, "m[os=a] (late)", "cancelled", "the run was cancelled", None, json.dumps(wait)),
        (1, "done", "succeeded", None, None, None),
        (2, "pages/[id].c", "succeeded", None, None, None),
    ]
    with closing(database.connect(tmp_path, MIGRATIONS[:3])) as db:
        db.executemany(
            "INSERT INTO runs (project, workspace, engine, vars, selection, status, owner, token,"
            " started, ended, kind) VALUES ('', '', 'local', '{}', '[]', 'failed', '', '', 0, 1, ?)",
            [("run",), ("build",)],
        )
        db.executemany(
            "INSERT INTO jobs (run, name, status, reason, turn, last_wait, fingerprint)"
            " VALUES (?, ?, ?, ?, ?, ?, '')",
            jobs,
        )
        rows = [(job, number, json.dumps(record)) for job, number, record in attempts]
        db.executemany("INSERT INTO attempts VALUES (?, ?, ?)", rows)
    with Store(tmp_path) as store:
        found = store.runs.result(1).jobs + store.runs.result(2).jobs
        placeholders = [name for name, job in store.runs.jobs(1).items() if job.is_placeholder]
    assert [(job.family, job.reason_kind, job.reason_job) for job in found] == [
        ("m", "not_retried", None),
        ("after", "need_failed", "m[n=[1]]"),
        ("env", "cannot_start", None),
        ("m", "cancelled", None),
        ("done", None, None),
        ("pages/[id].c", None, None),
    ]
    assert (found[0].turn.kind, found[3].last_wait.kind) == ("pool", "lock")
    told = [(attempt.interrupted, attempt.decision_kind) for attempt in found[0].attempts]
    assert (told, placeholders) == ([(True, None), (False, "not_retried")], ["m[os=a] (late)"])
