"""#! lines, braces and odd names of files, on every engine."""

import os
import shutil
from xml.etree import ElementTree

import pytest

from tests.engines.test_contract import processes, setting, with_processes, work  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), with_processes]


def test_a_script_names_its_interpreter(work, setting):  # noqa: F811
    jobs = {
        "awk": {"run": '#!/bin/env -S awk -f\nBEGIN { print "awk" }'},
        "stops": {"run": "#!/bin/sh -u\necho sh\n(exit 7)\necho on"},
    }
    if setting.name == "local" and shutil.which("node"):
        jobs["node"] = {"run": "#!/usr/bin/env node\nconsole.log('node')"}
    work.jobs(**jobs)
    result = work.run()
    assert {name: result.log(name) for name in jobs} == {
        name: f"{'sh' if name == 'stops' else name}\n" for name in jobs
    }
    assert result.last("stops")["exit_code"] == 7


def copy_each(work, names):  # noqa: F811
    (work / "in").mkdir()
    for name in names:
        (work / "in" / name).touch()
    copy = {
        "matrix": {"f": {"glob": "in/*"}},
        "inputs": ["${{ matrix.f }}"],
        "outputs": ["{out,also}/${{ matrix.f }}"],
        "run": 'test -e "$MATRIX_F"; mkdir -p out/in also/in; printf %s "$MATRIX_F" | tee "out/$MATRIX_F" >"also/$MATRIX_F"',
    }
    work.jobs(copy=copy)
    result = work.run("--junit", "junit.xml", "--report", "report.html")
    assert list(result.statuses.values()) == ["succeeded"] * len(names), result
    for name in names:
        for folder in ("out", "also"):
            assert (work / folder / "in" / name).read_bytes() == os.fsencode(f"in/{name}")
    cases = ElementTree.parse(work / "junit.xml").iter("testcase")
    assert [case.get("name") for case in cases] == list(result.jobs)
    for name in result.jobs:
        assert work.yurt("logs", name).returncode == 0


def test_odd_names(work):  # noqa: F811
    copy_each(work, ["a\nb\tc\n", "-[x]=,'\"\\ ${a} %{b}", "y" * 255])


def test_a_name_that_is_not_utf_8(work):  # noqa: F811
    copy_each(work, ["caf\udce9"])
