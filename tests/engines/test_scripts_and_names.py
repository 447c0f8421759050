"""#! lines, braces, env files, and odd names of files and jobs, on every engine."""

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


def test_env_files_and_names_with_line_breaks(work):  # noqa: F811
    (work / ".env").write_text("DB_PASSWORD=correct-horse\napp.url=pg://a:${DB_PASSWORD}@db")
    value, name = "x\ny\\ ${z}", "b\nc\\"
    work.jobs(
        a={"env_file": ".env", "matrix": {"v": [value]}, "run": ["env"], "dir": "."},
        **{name: {"run": 'printf %s "$YURT_JOB"'}},
    )
    result = work.run("--junit", "junit.xml", "--report", "report.html")
    assert result.code == 0, result
    shown, stars = "\n" + work.yurt("logs", f"a[v={value}]").stdout, "*" * len("correct-horse")
    for line in (f"MATRIX_V={value}", f"DB_PASSWORD={stars}", f"app.url=pg://a:{stars}@db"):
        assert f"\n{line}\n" in shown
    assert result.log(name) == name
    assert len(list(ElementTree.parse(work / "junit.xml").iter("testcase"))) == 2
    assert "correct-horse" not in (work / "report.html").read_text()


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
