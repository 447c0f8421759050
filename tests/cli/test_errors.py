"""An error opens with `yurt: `, unless it opens with the FILE:LINE that an editor looks for."""

import logging
import socket

import pytest

from tests.rigs.in_process import yurt_in_process
from yurt.cli import debug


def test_an_address_is_not_taken_for_a_place_in_a_file(work):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        refused = work.yurt("serve", "--listen", address)
    assert refused.stderr.startswith(f"yurt: cannot listen on {address}: ")


@pytest.mark.parametrize(
    ("job", "command", "start"),
    [
        ("{run: x, memory: 5}", "check", "yurt.yaml:2: memory: '5' has no unit"),
        ("{run: [", "check", "yurt.yaml:2: not valid YAML"),
        ("{run: x, matrix: {f: {glob: '*.c'}}}", "run", "yurt.yaml:2: job a: "),
        ("{run: x, matrix: {f: {glob: '*.c'}}}", "run a", "yurt.yaml:2: job a: "),
        ("{run: x, matrix: {f: {glob: '*.c'}}}", "check", "yurt.yaml:2: job a: "),
        ("{run: x, nomad: {Stop: true}}", "check", "yurt.yaml:2: nomad: "),
        ("{run: x, memory: 900TB}", "run --dry-run", "yurt.yaml:2: a can never start"),
        ("{run: x}", "check -f absent:1", "yurt: cannot read absent:1: "),
        ("{run: x}", "run b", "yurt: unknown job 'b'"),
    ],
)
def test_only_a_fault_at_a_line_has_no_prefix(work, job, command, start):
    work.write(f"jobs:\n  a: {job}")
    refused = yurt_in_process(work, *command.split())
    assert (refused.returncode, refused.stderr[: len(start)]) == (2, start)


def test_debug_shows_every_logger_of_yurts_and_no_other(monkeypatch, capsys):
    monkeypatch.setattr(root := logging.getLogger("yurt"), "handlers", [])
    debug.turn_on()
    try:
        for name in ("yurt", "yurt.pools.any.module", "aiohttp"):
            logging.getLogger(name).debug("heard")
    finally:
        root.setLevel(logging.NOTSET)
    said = [line.split()[2] for line in capsys.readouterr().err.splitlines()]
    assert said == ["yurt:", "yurt.pools.any.module:"]
