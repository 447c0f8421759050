"""Which processes of a build's tool are adopted, when, and under what name."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.rigs.needs import until
from tests.rigs.workspace import MIB
from yurt.builds.adoption import Finder

OBEDIENT = """
import os, sys
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""
TAKE = "rows = b'x' * (40 << 20)"


@pytest.fixture
def start(tmp_path):
    """Starts a small program. Its `do` runs one line in it."""
    (tmp_path / "one.py").write_text(OBEDIENT)
    started = []

    def start(*args):
        command = [sys.executable, "-S", "one.py", *args]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, cwd=tmp_path, text=True, **pipes)
        started.append(process)

        def do(line):
            print(line, file=process.stdin, flush=True)
            return process.stdout.readline()

        do("pass")
        return SimpleNamespace(pid=process.pid, do=do)

    yield start
    for process in started:
        process.communicate()


class Tool:
    """This process stands for the tool, in one build."""

    def __init__(self, folder, pids, learned=None):
        self._pids, learned = pids, learned or {}
        self._finder = Finder(
            str(folder), 300 * MIB, lambda pid: False, lambda key: learned.get(key.name, 0)
        )

    def own_pids(self):
        return [os.getpid(), *self._pids]

    def scan(self):
        return self._finder.scan(self)

    def first_found(self):
        found = []
        until(lambda: found.extend(self.scan()) or found)
        return found[0]


def key_of(folder, program):
    program.do(TAKE)
    return Tool(folder, [program.pid]).first_found().key.name


def test_a_program_that_was_heavy_is_found_before_it_takes_memory(tmp_path, start):
    learned = {key_of(tmp_path, start("a")): 50 * MIB, key_of(tmp_path, start("b")): 5 * MIB}
    heavy, light, new = start("a"), start("b"), start("c")
    found = Tool(tmp_path, [heavy.pid, light.pid, new.pid], learned).scan()
    assert [program.pids for program in found] == [[heavy.pid]]


def test_the_output_that_a_program_opens_does_not_rename_it(tmp_path, start):
    program = start("out.bin")
    tool = Tool(tmp_path, [program.pid])
    assert tool.scan() == []
    program.do(f"open('out.bin', 'w').close(); {TAKE}")
    assert tool.first_found().name.endswith(" one.py")


def test_a_small_fork_is_left_alone_since_it_may_start_another_program(tmp_path, start):
    parent = start()
    child = int(parent.do("print(os.fork() or os._exit(len(os.read(0, 1))), end='')"))
    everything_was_heavy = SimpleNamespace(get=lambda name, default: 50 * MIB)
    found = Tool(tmp_path, [parent.pid, child], everything_was_heavy).scan()
    assert [program.pids for program in found] == [[parent.pid]]


def test_a_pipeline_is_one_program_and_takes_in_those_that_start_late(tmp_path):
    (tmp_path / "one.py").write_text(f"import sys; {TAKE}; sys.stdin.read()")
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "one.py"], cwd=tmp_path, stdin=pipe, stdout=pipe) as one:
        cat = subprocess.Popen(["cat"], cwd=tmp_path, stdin=one.stdout, stdout=pipe)
        tool = Tool(tmp_path, pids := [one.pid, cat.pid])
        program = tool.first_found()
        assert (program.name.endswith(" one.py | cat"), program.pids) == (True, pids)
        count = subprocess.Popen(["wc"], stdin=cat.stdout, stdout=pipe)
        pids.append(count.pid)
        until(lambda: not tool.scan() and program.pids == pids)
    count.communicate()
    cat.communicate()
