"""A retry starts as the first attempt did."""

import pytest

from tests.rigs.workspace import spike
from yurt.base.streams.replays import REPLAYED_BYTES

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cgroups")]

EXEC = "yurt exec --file ../hard.yaml --worker hard --memory 30MB --memory-max 100MB"
FIRST_DIES = f"[ $YURT_ATTEMPT = 2 ] || {spike(200)}"
# Copies some of its input, is killed the first time, and copies the rest.
COPIER = f"-- sh -c 'dd bs=1 count=9000 2>/dev/null; {FIRST_DIES} 2>/dev/null; cat'"


@pytest.fixture(autouse=True)
def worker_that_is_retried(work):
    (work.root / "hard.yaml").write_text("workers: {hard: {grow: false}}")


@pytest.mark.parametrize(
    "script",
    [
        f"{EXEC} {COPIER} <in >out",
        f"cat in | {EXEC} {COPIER} >out",
        f"head -n1 in >out; tail -n+2 in | {EXEC} {COPIER} >>out",
        f"{{ read a; echo $a; {EXEC} {COPIER}; }} <in >out",
        f"cat in | {EXEC} --hold-output {COPIER} | cat >out",
        f"{EXEC} -- sh -c 'exec <$0; dd bs=1 count=99 2>/dev/null; {FIRST_DIES} 2>/dev/null; cat' <(cat in) >out",
        f"{EXEC} -- sh -c 'exec <&3; head -n9; {FIRST_DIES} 2>/dev/null; cat' 3<in >out",
    ],
    ids=["files", "pipe", "append", "shared offsets", "held", "substitution", "descriptor"],
)
def test_exec_gives_the_whole_output_once(work, script):
    done = work.shell(f"seq 100000 >in; set -eo pipefail; {script}; cmp in out")
    assert done.returncode == 0, done.stdout
    assert "retrying with 60 MiB" in done.stdout
    assert "taken back" not in done.stdout


def test_a_pipe_beyond_the_bound_is_not_retried(work):
    command = f"cat >/dev/null; echo tried; {FIRST_DIES}"
    done = work.shell(f"head -c {REPLAYED_BYTES + 1} /dev/zero | {EXEC} -- sh -c '{command}'")
    assert (done.returncode, done.stdout.count("tried\n")) == (137, 1)
    assert "not retried: it has read over 256 MiB from a pipe" in done.stdout


def test_output_that_cannot_be_written_is_no_success(work):
    done = work.shell(f"{EXEC} --hold-output -- echo hello >/dev/full")
    assert (done.returncode, "No space left" in done.stdout) == (125, True)


def test_a_retry_does_not_see_what_the_killed_attempt_made(work):
    work.shell("mkdir dist; echo before | tee dist/old dist/renamed dist/grows")
    first = f"mkdir new; mv dist/renamed new; rm dist/old; echo more >>dist/grows; {spike(200)}"
    script = f"if [ $YURT_ATTEMPT = 1 ]; then {first}; fi; mkdir new; grep -r . dist new | sort"
    work.jobs(a={"memory": "30MB", "grow": False, "outputs": ["dist", "new"], "run": script})
    result = work.run()
    assert result.log("a").split() == [
        "dist/grows:before",
        "dist/old:before",
        "dist/renamed:before",
    ]
    assert "put back dist/grows, dist/old, dist/renamed and removed new/renamed" in result.stderr
