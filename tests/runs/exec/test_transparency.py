"""A command gives the same bytes and status under `yurt exec` as it does bare."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from tests.rigs.needs import PATIENCE, ROOT, until
from tests.rigs.terminal import AWAITS_CTRL_C, CTRL_BACKSLASH, CTRL_C, CTRL_Z, Terminal
from tests.rigs.workspace import YURT, Workspace, await_file, is_alive

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cgroups")]

PLAIN = f"{YURT} exec --"
RETRYING = f"{YURT} exec --memory 200MB --memory-max 400MB --"
HOLDING = f"{YURT} exec --memory 200MB --memory-max 400MB --hold-output --"
PYTHON = f"{sys.executable} -S"
SEEKS = "import os; os.write(1, b'....end'); os.lseek(1, 0, 0); os.write(1, b'head')"

# `$X` is the prefix.
SCRIPTS = {
    "pipes": "seq 200000 | $X sort -rn | md5sum",
    "any bytes": r"printf '\0\377\r\n\033' | $X cat | od -c",
    "files": "seq 50000 >in; $X tac <in >out; md5sum out",
    "appending": "echo first >out; $X echo second >>out; cat out",
    "a shared offset": "{ echo a; $X echo b; echo c; } >out; cat out",
    "both streams in order": "$X sh -c 'for i in 1 2 3; do echo o$i; echo e$i >&2; done' 2>&1 | cat",
    "each stream apart": "$X sh -c 'echo out; echo err >&2' >out 2>err; cat out; echo -; cat err",
    "the rest of a pipe": "seq 3 | { $X sh -c 'read a; echo got $a'; cat; }",
    "the rest of a file": "seq 3 >in; { read a; $X sh -c 'read a; echo got $a'; cat; } <in",
    "a pipe that is not read": "seq 2 | while read n; do $X echo $n; done",
    "a closed stdin": "$X sh -c 'cat 2>/dev/null; echo $?' <&-",
    "a reader that leaves": "$X seq 1000000 | head -n1; echo ${PIPESTATUS[*]}",
    "other descriptors": "$X sh -c 'cat <&3; echo five >&5' 3<<<three 5>out; cat out",
    "process substitution": "$X diff <(echo a) <(echo b)",
    "arguments": """$X printf '[%s]' '' ' ' '*' '$HOME' "it's" -- --help""",
    "an exit status": "$X sh -c 'exit 125'; echo $?; $X sh -c 'exit 255'",
    "a death": "{ $X sh -c 'kill -9 $$'; } 2>/dev/null",
    "no such program": "$X ./absent 2>/dev/null; echo $?; : >plain; $X ./plain 2>/dev/null",
    "a script with no #!": "echo 'echo ran' >plain; chmod +x plain; $X ./plain",
    "umask and limits": "umask 027; ulimit -n 300; $X sh -c 'umask; ulimit -n'",
    "a folder behind a link": "mkdir real; ln -s real link; cd link; $X sh -c 'basename $PWD'",
    "the environment": "f() { :; }; export -f f; env LANG=C LC_ALL= IFS=x odd.name=1 $X env | grep -v ^YURT_ | grep -v PWD= | sort",
    "an empty environment": "env -i YURT_STATE_DIR=$YURT_STATE_DIR $X /usr/bin/env | grep -v ^YURT_",
    "ignored signals": "trap '' HUP INT USR1; $X env --list-signal-handling true",
    "a writer in the background": "$X bash -c 'seq 9 > >(sleep 0.2; cat)' | cat",
}


def both_ways(tmp_path, prefix, observe):
    seen = []
    for name, words in (("bare", ""), ("under", prefix)):
        with closing(Workspace(tmp_path, name)) as work:
            seen.append(observe(work, words))
    assert seen[1] == seen[0]
    return seen[0]


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_streams_and_status(tmp_path, script):
    """The workspaces share a store, so that only the first yurt has to make one."""
    seen = {}
    for name, words in {"bare": "", "once": PLAIN, "retrying": RETRYING, "held": HOLDING}.items():
        with closing(Workspace(tmp_path, name)) as work:
            done = work.shell(script.replace("$X", words))
        seen[name] = done.returncode, done.stdout
    assert seen == dict.fromkeys(seen, seen["bare"])
    assert seen["bare"] != (0, "") or "env -i" in script


@pytest.mark.parametrize("prefix", [PLAIN, RETRYING])
def test_a_file_of_its_own_can_be_sought_in(tmp_path, prefix):
    def observe(work, words):
        return work.shell(f"{words} {PYTHON} -c {shlex.quote(SEEKS)} >out; cat out").stdout

    assert both_ways(tmp_path, prefix, observe) == "headend"


def test_a_socket_keeps_what_was_not_read(tmp_path):
    def observe(work, words):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(b"one\ntwo\n")
            command = [*words.split(), "sh", "-c", "read a; echo $a"]
            said = subprocess.check_output(command, stdin=theirs, env=work.env, cwd=work.path)
            return said, theirs.recv(99)

    assert both_ways(tmp_path, RETRYING, observe) == (b"one\n", b"two\n")


def test_only_the_listed_variables_are_added(work):
    added = set(re.findall(r"^(YURT_\w+)=", work.yurt("exec", "--", "env").stdout, re.MULTILINE))
    section = (
        (ROOT / "docs/reference/commands.md")
        .read_text()
        .partition("## exec")[2]
        .partition("\n## ")[0]
    )
    assert added - set(work.env) == set(re.findall(r"YURT_\w+", section))


# Counts each signal, until a file appears.
COUNTER = """
import os, signal, time
for name in "HUP INT QUIT TERM USR1 USR2 ALRM WINCH".split():
    signal.signal(getattr(signal, "SIG" + name), lambda number, _: print(number, file=open("got", "a")))
print(file=open("ready", "w"))
while not os.path.exists("go"):
    time.sleep(0.01)
raise SystemExit(7)
"""
NAMES = ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH"]


def start_alone(work, words, *command):
    return subprocess.Popen(
        ["env", "--default-signal", *words.split(), *command],
        cwd=work.path,
        env=work.env,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(tmp_path, send):
    numbers = [getattr(signal, f"SIG{name}") for name in NAMES]

    def observe(work, words):
        process = start_alone(work, words, sys.executable, "-c", COUNTER)
        work.read("ready")
        for count, number in enumerate(numbers, 1):
            send(process.pid, number)
            until(lambda: len(work.lines("got")) >= count)  # noqa: B023
        (work / "go").touch()
        return process.wait(PATIENCE), work.lines("got")

    assert both_ways(tmp_path, PLAIN, observe) == (7, [str(int(each)) for each in numbers])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1])
def test_a_death_by_a_signal_is_one(tmp_path, number):
    def observe(work, words):
        process = start_alone(work, words, "sh", "-c", "echo >ready; exec sleep 3000")
        work.read("ready")
        os.killpg(process.pid, number)
        return process.wait(PATIENCE)

    assert both_ways(tmp_path, RETRYING, observe) == -number


def test_a_signal_that_is_seen_after_the_commands_death_is_still_died_of(work):
    process = start_alone(work, PLAIN, "sh", "-c", "echo $$ >ready; exec sleep 3000")
    command = int(work.read("ready"))
    process.send_signal(signal.SIGSTOP)
    os.killpg(process.pid, signal.SIGINT)
    until(lambda: not is_alive(command))
    process.send_signal(signal.SIGCONT)
    assert process.wait(PATIENCE) == -signal.SIGINT


WAITS = f"sh -c 'exec {AWAITS_CTRL_C}'"
HANDLES = f"""sh -c 'trap "echo handled >>said; exit 3" INT; echo >ready; {await_file("never")}'"""
KEYS = {
    "a terminal is one": ("$X sh -c 'test -t 0 && test -t 1 && test -t 2 && echo >/dev/tty'", ""),
    "typing": ("$X sh -c 'echo >ready; read word; echo $word >said'", "hello\n"),
    "Ctrl-C ends a script": (f'bash -c "$X {WAITS}; echo went on >said"', CTRL_C),
    "Ctrl-C is handled": (f"$X {HANDLES}; echo $? >>said", CTRL_C),
    "Ctrl-backslash": (f"ulimit -c 0; $X {WAITS}", CTRL_BACKSLASH),
    "Ctrl-Z and fg": ("$X sh -c 'echo >ready; read word; echo $word >>said'; echo $? >said; echo >stopped; fg", CTRL_Z),
}  # fmt: skip


@pytest.mark.parametrize("case", KEYS)
def test_keys(tmp_path, case):
    line, keys = KEYS[case]

    def observe(work, words):
        with closing(Terminal(work)) as terminal:
            (work / "said").touch()
            terminal.type(f"PROMPT_COMMAND='echo $? >>statuses'\n{line.replace('$X', words)}\n")
            if keys:
                work.read("ready")
                terminal.type(keys)
            if keys == CTRL_Z:
                work.read("stopped")
                terminal.type("again\n")
            until(lambda: len(work.lines("statuses")) == 2, "the prompt")
            return work.lines("statuses"), (work / "said").read_text()

    both_ways(tmp_path, RETRYING, observe)
