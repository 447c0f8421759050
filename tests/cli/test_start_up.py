"""Imports are most of the time of a short command, so each command loads only what it uses."""

import subprocess
import sys

import pytest

from tests.rigs.in_process import yurt_in_process

LIBRARIES = [
    *("aiohttp", "jinja2", "prometheus_client", "rich", "typing_extensions"),
    *("ctypes", "difflib", "importlib.metadata", "tarfile"),
    *("ipaddress", "msgspec.inspect", "ssl", "textwrap", "tokenize"),
    *("bz2", "locale", "lzma", "shutil"),
]
NO_LOCAL_COMMAND_NEEDS = [
    *LIBRARIES,
    *("yurt.ci", "yurt.net", "yurt.pools", "yurt.scaling", "yurt.server", "yurt.builds"),
    *("yurt.engines.nomad", "yurt.engines.members", "yurt.engines.local.container"),
    *("yurt.engines.local.services", "yurt.policy.pools", "yurt.sizing.traces"),
    *("yurt.files.undo", "yurt.policy.jobs.retry", "yurt.runs.resume", "yurt.sizing.advice"),
]
ONLY_A_FILE_NEEDS = [
    *("hashlib", "tempfile", "yaml"),
    *("yurt.config.load", "yurt.config.keys", "yurt.config.document"),
    *("yurt.files", "yurt.runs.file", "yurt.runs.cache", "yurt.config.project"),
]
ONLY_A_RETRY_NEEDS = ["yurt.base.streams.attempts", "yurt.base.streams.captures"]


def imports_in(trace):
    return {line.split("'")[1] for line in trace.splitlines() if line.startswith("import '")}


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("exec -- true", NO_LOCAL_COMMAND_NEEDS + ONLY_A_FILE_NEEDS + ONLY_A_RETRY_NEEDS),
        ("run", NO_LOCAL_COMMAND_NEEDS),
    ],
    ids=["exec", "run"],
)
def test_a_plain_command_imports_nothing_that_it_can_do_without(work, command, unwanted):
    work.jobs(a={"run": "true"})
    yurt_in_process(work, "runs")  # Making the store loads its migrations.
    work.prefix = [sys.executable, "-v"]
    done = work.yurt(*command.split())
    # A `.pth` file of some other package may import anything.
    bare = subprocess.run([*work.prefix, "-c", ""], env=work.env, capture_output=True, text=True)
    imported = imports_in(done.stderr) - imports_in(bare.stderr)
    assert (done.returncode, "yurt.engines.local.engine" in imported) == (0, True)
    assert imported.intersection(unwanted) == set()


def test_a_large_file_that_was_read_before_needs_no_parser(work):
    work.jobs(**{f"job{n}": {"run": "true", "description": "x" * 100} for n in range(100)})
    yurt_in_process(work, "runs")
    work.prefix = [sys.executable, "-v"]
    first, second = (imports_in(work.yurt("run", "job1").stderr) for _ in range(2))
    assert ("yaml" in first, "yaml" in second) == (True, False)
