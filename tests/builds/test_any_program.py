"""Heavy programs that are not known to be safe to run twice, with cgroups and by sampling."""

import re
import sys

import pytest

from tests.rigs.builds import write_tree
from tests.rigs.needs import need_programs
from tests.rigs.workspace import MIB, await_file, ramp

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("either_way")]


def makefile(count, mebibytes):
    names = " ".join(f"t{number}" for number in range(count))
    return f"all: {names}\n{names}:\n\t@echo $@ >>starts; {ramp(mebibytes, 'sleep 0.3')}\n"


def attempts(result):
    return [attempt for job in result.jobs.values() for attempt in job["attempts"]]


def test_makes_scripts_are_held_learned_and_never_run_again(work):
    need_programs("make")
    write_tree(
        work, {"Makefile": "all:\n\t@$(MAKE) -C below\n", "below/Makefile": makefile(4, 100)}
    )
    for _ in range(2):
        built = work.build("make", "-j8", mib=300, flags=["--capacity-cpu=1"])
        assert (built.code, [each["outcome"] for each in attempts(built)]) == (0, ["ok"] * 4)
        assert built.json["build"]["peak_bytes"] <= 300 * MIB
        assert any(each["holds"] for each in attempts(built))
    assert all(100 * MIB < each["memory_bytes"] < 120 * MIB for each in attempts(built))
    assert sorted(work.lines("below/starts")) == sorted(["t0", "t1", "t2", "t3"] * 2)


def test_programs_that_fit_are_never_held(work):
    need_programs("make")
    write_tree(work, {"Makefile": makefile(3, 80)})
    built = work.build("make", "-j8", mib=2000, flags=["--capacity-cpu=1"])
    assert [each["holds"] for each in attempts(built)] == [[]] * 3


def test_forked_workers_that_their_parent_waits_for(work):
    (work / "pool.py").write_text(
        "import multiprocessing, time\n"
        "def work(n):\n"
        "    return len([(b'x' * 2**20, time.sleep(0.004)) for _ in range(100)])\n"
        "with multiprocessing.get_context('fork').Pool(4) as pool:\n"
        "    print(sum(pool.map(work, range(4), 1)))\n"
    )
    built = work.build(sys.executable, "pool.py", mib=300)
    assert (built.code, built.stdout, built.json["build"]["peak_bytes"] <= 300 * MIB) == (0, "400\n", True)  # fmt: skip


def test_a_step_that_never_fits_fails_below_a_heavy_program_that_waits_for_it(work):
    step = f"yurt-step {ramp(400)}"
    built = work.build("sh", "-c", f"{ramp(40, step)}; exit $?", mib=150)
    assert (built.code, "even alone; the capacity is 150 MiB" in built.stderr) == (1, True)


def test_a_program_that_can_never_fit_is_named_without_its_secrets(work):
    built = work.build("sh", "-c", f"echo >>starts; {ramp(400, 'true --token=hunter2')}; exit $?", mib=150)  # fmt: skip
    assert (built.code, len(work.lines("starts"))) == (137, 1)
    said = r"yurt: python\S*( \S*ramp.py)? was killed.* more than 1?\d\d MiB.*capacity is 150 MiB"
    assert re.search(said, built.stderr), built.stderr
    assert "hunter2" not in built.stderr + str(built.jobs) + work.yurt("sizes").stdout


def test_a_hold_cuts_no_write_short_and_is_hidden_from_a_shell_with_job_control(work):
    """Each program is in one large write, to a reader that is not ready, as it is held."""
    (work / "writes.py").write_text(
        "import os, threading, time\n"
        "(writing := threading.Thread(target=os.write, args=[1, b'x' * 3_000_000])).start()\n"
        "rows = [(b'x' * 2**20, time.sleep(0.004)) for _ in range(100)]\n"
        "open(os.environ['FULL'], 'w').close()\n"
        "writing.join()\n"
    )
    pipeline = f"FULL=$1 {sys.executable} writes.py | {{ {await_file('$1')}; wc -c; }}"
    (work / "one.sh").write_text(f"set -em -o pipefail; {pipeline}")
    built = work.build("sh", "-c", "seq 4 | xargs -n1 -P4 bash one.sh", mib=300)
    assert (built.code, built.stdout.split()) == (0, ["3000000"] * 4), built.stderr
    assert any(each["holds"] for each in attempts(built))


def test_pipelines_with_two_heavy_ends_take_turns(work):
    """The reader grows only once the writer is full, and the writer waits for the reader."""
    need_programs("make")
    (work / "end.py").write_text(
        "import sys, time\n"
        "first = sys.stdin.buffer.read(1)\n"
        "rows = [(b'x' * 2**20, time.sleep(0.004)) for _ in range(70)]\n"
        "print(len(sys.stdin.buffer.read()) if first else 'x' * 999_999)\n"
    )
    end = f"{sys.executable} end.py"
    (work / "Makefile").write_text(f"all: a b c\na b c:\n\t@{end} </dev/null | {end} >$@\n")
    built = work.build("make", "-j8", mib=270)
    assert (built.code, [work.read(name) for name in "abc"]) == (0, ["999999\n"] * 3), built.stderr
    assert [each["peak_bytes"] > 140 * MIB for each in attempts(built)] == [True] * 3


@pytest.mark.parametrize("writer", ["{}", "sh -c '{}; true'"], ids=["program", "script"])
def test_make_removes_the_target_of_a_pipeline_whose_program_is_killed(work, writer):
    need_programs("make")
    (work / "Makefile").write_text(f"out:\n\t@{writer.format(ramp(400))} | cat >$@\n")
    built = work.build("make", mib=150)
    assert (built.code, (work / "out").exists()) == (2, False), built.stderr


@pytest.mark.parametrize("prefix", ["", "yurt-step"], ids=["adopted", "step"])
def test_a_build_fails_although_its_script_overlooks_a_kill(work, prefix):
    built = work.build("sh", "-c", f"list=$({prefix} {ramp(400)}); echo done", mib=150)
    assert (built.code, built.stdout, built.json["status"]) == (137, "done\n", "failed")
    assert "its outputs may be incomplete" in built.stderr


def test_a_program_that_the_build_leaves_running_has_not_succeeded(work):
    left = ramp(80, f"touch full; {await_file('never')}")
    built = work.build("sh", "-c", f"{left} & {await_file('full')}", mib=300)
    assert (built.code, list(built.statuses.values())) == (0, ["cancelled"])
    assert "ramp.py" not in work.yurt("sizes").stdout


def test_a_program_that_was_killed_gets_its_room_ahead_of_younger_ones(work):
    """Given their memory bit by bit, the four others would again leave the first too little."""
    need_programs("make")
    others = f"b c d e:\n\t@sleep 0.5; {ramp(40, await_file('a'))}\n"
    (work / "Makefile").write_text(f"all: a b c d e\na:\n\t@{ramp(225, 'touch a')}\n{others}")
    assert work.build("make", "a", mib=220).code == 2
    built = work.build("make", "-j8", mib=330)
    assert (built.code, attempts(built)[0]["holds"]) == (0, []), built.stderr
