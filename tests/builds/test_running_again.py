"""Steps that run out of memory, with cgroups and by sampling."""

import os
import re
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from tests.rigs.builds import MAKEFILE, source_of, write_tree
from tests.rigs.needs import need_programs, until
from tests.rigs.terminal import CTRL_C, Terminal
from tests.rigs.workspace import MIB, await_file, hog, is_alive

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("either_way")]

# The older step holds 100 of 200 MiB until the younger one has been killed for asking 110. Were it
# larger, its predicted growth alone could have the younger one killed, before that has grown.
RIVAL = f"yurt-step sh rival.sh & {await_file('holding')}"
# Until yurt has ranked the two, the kernel would take the larger. A new child may miss its score.
RANKED = "for _ in $(seq 50); do grep -q 1000 /proc/self/oom_score_adj || sleep 0.05; done"
# It forks nothing once it has grown, since without cgroups a child of that instant escapes the kill.
GROW = "dd if=/dev/zero bs=110M count=1 2>/dev/null | sleep 3000"
FILES = {
    "rival.sh": hog(100, f"touch holding; {await_file('again')}"),
    "grow.sh": f"if [ -e tried ]; then touch again; else touch tried; {RANKED}; {GROW}; fi",
}


@pytest.fixture(autouse=True)
def small_first_guess(work):
    """It is the capacity divided among the cores, and must fit beside the rival."""
    work.env["YURT_CAPACITY_CPU"] = "8"


def killed_once(work, script, **options):
    """Builds a script whose steps call grow.sh. The rival lets go once it sees the kill."""
    write_tree(work, FILES | {"build.sh": f"{RIVAL}\n{script}\nstatus=$?; touch again; wait; exit $status\n"})  # fmt: skip
    process = work.start("build", "--quiet", "--capacity-memory=200MB", "--", "bash", "build.sh", **options)  # fmt: skip
    until(lambda: (work / "tried").exists() and has_been_killed(work))
    (work / "again").touch()
    return work.finish(process)


def has_been_killed(work):
    shown = work.show()
    return any("evicted" in shown.outcomes(name) for name in shown.jobs)


def said(stderr):
    return [line for line in stderr.splitlines() if "best effort" not in line]


def test_the_youngest_runs_again_and_its_output_appears_once(work):
    step = "echo out; echo one >/dev/stderr; echo two >/dev/stderr; echo part >>$2; sh grow.sh"
    done = killed_once(work, f"yurt-step sh -c '{step}' sh -o made")
    assert (done.returncode, done.stdout, said(done.stderr)) == (0, "out\n", ["one", "two"])
    assert work.read("made") == "part\n"
    shown = work.show()
    assert [shown.outcomes(name) for name in shown.jobs] == [["ok"], ["evicted", "ok"]]


@pytest.mark.parametrize(
    "feed",
    ["seq 99999 | {}", "{{ read -r _; {}; }} <numbers", "{}"],
    ids=["a pipe", "the rest of a file", "yurt's own pipe"],
)
def test_it_gets_its_whole_input_again(work, feed):
    (work / "numbers").write_text("".join(f"{number}\n" for number in range(100_000)))
    step = "yurt-step sh -c 'head -c 50000; sh grow.sh </dev/null; cat'"
    with subprocess.Popen(["seq", "99999"], stdout=subprocess.PIPE) as numbers:
        done = killed_once(work, feed.format(step), stdin=numbers.stdout)
    assert done.stdout.split() == [str(number) for number in range(1, 100_000)]


def test_an_input_that_cannot_be_replayed_fails_the_step(work):
    done = killed_once(work, "yurt-step sh -c 'cat $0; sh grow.sh' <(echo data)")
    assert (done.returncode, done.stdout) == (137, "")
    assert "cannot replay /dev/fd/63" in done.stderr


@pytest.mark.parametrize(("use", "code"), [("echo row >&3", 137), (":", 0)])
def test_it_does_not_write_twice_to_a_file_that_its_caller_opened(work, use, code):
    done = killed_once(work, f"yurt-step sh -c '{use}; sh grow.sh' 3>rows")
    assert (done.returncode, "it has used descriptor 3" in done.stderr) == (code, bool(code))


def test_a_file_that_was_there_before_is_not_removed(work):
    (work / "own").write_text("precious\n")
    killed_once(work, "yurt-step sh -c 'echo more >>$2; sh grow.sh' sh -o own")
    assert work.lines("own")[0] == "precious"


def test_a_step_does_not_eat_the_input_of_its_loop(work):
    script = "seq 3 | while read -r n; do yurt-step echo $n; done"
    assert work.build("sh", "-c", script).stdout == "1\n2\n3\n"


def test_a_pipeline_of_steps_finishes_on_one_core(work):
    script = f"{{ {await_file('reading')}; yurt-step echo a; }} | yurt-step sh -c 'touch reading; tr a b'"  # fmt: skip
    assert work.build("sh", "-c", script, flags=["--capacity-cpu=1"]).stdout == "b\n"


def test_gccs_warnings_appear_once_and_in_colour_and_its_pipe_is_whole(work):
    need_programs("gcc", "make")
    sources = {f"{name}.c": "#warning heed\n" + source_of(name, 110) for name in "ab"}
    write_tree(work, sources | {"Makefile": "CFLAGS = -pipe\n" + MAKEFILE})
    work.shell("gcc -c -o plain a.c")
    # Until gcc has printed its warning, the older step holds the memory that it will need.
    write_tree(work, FILES | {"build.sh": f"{RIVAL}; touch tried; make -s -j2"})
    with closing(Terminal(work)) as terminal:
        terminal.type("yurt build --capacity-memory=200MB -- sh build.sh; echo $? >status\n")
        until(lambda: (work / "tried").exists() and has_been_killed(work))
        (work / "again").touch()
        assert work.read("status") == "0\n"
        terminal.await_text("largest step")
    assert len(re.findall(r"\x1b\[01;35m\x1b\[Kwarning: .*\r\n", terminal.screen)) == 2
    assert "\r\r" not in terminal.screen
    assert (work / "a.o").read_bytes() == (work / "plain").read_bytes()
    (work / "a.o").unlink(), (work / "b.o").unlink()
    second = work.build("make", "-j2", mib=200)
    assert [second.outcomes(name) for name in sources] == [["ok"], ["ok"]]


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_step_that_can_never_fit_says_so_and_leaves_nothing(work, cc):
    need_programs(cc, "make")
    write_tree(work, {"big.c": "#warning heed\n" + source_of("big", 400), "Makefile": MAKEFILE})
    built = work.build("make", f"CC={cc}", mib=80)
    assert (built.code, built.stderr.count("warning: ")) == (2, 1)
    assert re.search(r"big.c needs more than \d\d MiB.*capacity is 80 MiB", built.stderr)
    assert sorted(os.listdir(work.path)) == ["Makefile", "big.c"]


def test_a_step_gives_way_to_a_program_that_cannot_run_again(work):
    step = f"yurt-step sh -c '{hog(110, 'touch tried; ' + await_file('again'))}'"
    child = hog(110, f"{await_file('again')}; touch survived")
    process = work.start("build", "--capacity-memory=200MB", "--", "sh", "-c", f"{step} & {await_file('tried')}; {child}; wait $!")  # fmt: skip
    until(lambda: (work / "tried").exists() and has_been_killed(work))
    (work / "again").touch()
    assert work.finish(process).returncode == 0
    assert (work / "survived").exists()


def test_the_tools_own_memory_is_counted_and_never_taken(work):
    step = f"yurt-step sh -c '{hog(110, 'touch tried; ' + await_file('again'))}'"
    (work / "tool.py").write_text(
        "import os, subprocess, sys\n"
        "step = subprocess.Popen(sys.argv[1], shell=True)\n"
        f"os.system({await_file('tried')!r})\n"
        "memory = b'x' * 110 * 2**20\n"
        f"os.system({await_file('again')!r})\n"
        "del memory\n"
        "sys.exit(step.wait())\n"
    )
    process = work.start("build", "--capacity-memory=200MB", "--", sys.executable, "tool.py", step)
    until(lambda: (work / "tried").exists() and has_been_killed(work))
    (work / "again").touch()
    assert work.finish(process).returncode == 0
    # Of each stretch of time, the sample with the highest sum is kept: the one before the kill.
    assert max(each["tool_bytes"] for each in work.show().json["build"]["memory"]) > 50 * MIB


WAITING = "all: a b c\na b c:\n\tyurt-step sh -c 'echo so far >&2; echo half >$$0; echo >running; exec sleep 3000' $@\n"


def processes_of_a_stalled_build(work):
    """One step runs, and two wait."""
    work.read("running")
    until(lambda: len(work.show().jobs) == 3)
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.readlink(f"/proc/{pid}/cwd") == str(work.path):
                found.append(int(pid))
        except OSError:
            continue
    return found


@pytest.mark.parametrize("how", ["kill -9", "TERM", "yurt cancel"])
def test_nothing_is_left_behind(work, how):
    (work / "Makefile").write_text(WAITING)
    process = work.start("build", "--capacity-cpu=1", "--", "make", "-j3")
    pids = processes_of_a_stalled_build(work)
    assert len(pids) >= 6
    if how == "yurt cancel":
        assert work.yurt("cancel").returncode == 0
    else:
        process.send_signal(signal.SIGKILL if how == "kill -9" else signal.SIGTERM)
    status = {"kill -9": -signal.SIGKILL, "TERM": -signal.SIGTERM, "yurt cancel": 130}[how]
    assert (done := work.finish(process)).returncode == status
    until(lambda: not any(map(is_alive, pids)))
    if how != "kill -9":
        assert sorted(os.listdir(work.path)) == ["Makefile", "running"]
        assert "what it had printed:\nso far\n" in done.stderr
    assert work.show().json["status"] == ("failed" if how == "kill -9" else "cancelled")


def test_ctrl_c_ends_the_build_as_it_would_without_yurt(work):
    (work / "Makefile").write_text(WAITING)
    with closing(Terminal(work)) as terminal:
        terminal.type("yurt build --capacity-cpu=1 -- make -j3\n")
        pids = processes_of_a_stalled_build(work)
        terminal.type(CTRL_C)
        until(lambda: sum(map(is_alive, pids)) == 1)  # The terminal's shell.
        terminal.type("echo $? >status\n")
        status = work.read("status")
        terminal.await_text("3 interrupted")
    # make's handler reaps its children, which at times fails a wait that it had already begun.
    assert status in ("130\n", "2\n" if "wait: No child processes" in terminal.screen else None)


def test_a_rustc_that_is_too_large_for_its_tokens_gets_fewer(work):
    """This one takes 60 MiB for each token that it can get, and returns them."""
    rustc = f"""#!/bin/bash
        fds=${{MAKEFLAGS##*auth=}}; fds=${{fds%% *}}; tokens=
        while read -rt0.2 -n1 -u"${{fds%,*}}" token; do tokens+=$token; done
        {hog("$((60 + 60 * ${#tokens}))", "sleep 1")}
        printf %s "$tokens" >&"${{fds#*,}}"; echo "${{#tokens}} tokens"
    """
    write_tree(work, {"rustc": rustc, "Makefile": "all:\n\t+@yurt-step ./rustc lib.rs\n"})
    (work / "rustc").chmod(0o755)
    work.env |= {"YURT_CAPACITY_CPU": "3", "MAKEFLAGS": ""}
    for is_learned in (False, True):
        built = work.build("make", "-j5", mib=160)
        assert (built.stdout, built.outcomes("lib.rs") == ["ok"]) == ("0 tokens\n", is_learned)
