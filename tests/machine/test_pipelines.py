import os
import subprocess

from yurt.machine.ledger.pipelines import Pipeline
from yurt.policy.capacity.accounts import Account, RunHolder, unmanaged


def holder(read, written):
    return Account(unmanaged("a", 1, 0), RunHolder("exec", 1, 1, "/", (read, written)))


def test_commands_that_only_write_are_never_traced():
    pipeline, other = Pipeline((set(), {1})), holder(set(), {1})
    assert not pipeline.trace_new([other])
    assert pipeline.holders_among([other]) == []


def test_a_direct_pipe_needs_no_trace():
    other = holder({1}, set())
    assert Pipeline((set(), {1})).holders_among([other]) == [other]


def test_a_program_in_between_is_traced_once():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
        into, out_of = (os.fstat(end.fileno()).st_ino for end in (cat.stdin, cat.stdout))
        pipeline, other = Pipeline((set(), {into})), holder({out_of}, set())
        assert pipeline.holders_among([other]) == []
        assert [pipeline.trace_new([other]) for _ in range(2)] == [True, False]
        assert pipeline.holders_among([other]) == [other]
