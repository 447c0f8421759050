"""What `check` and `init` say of the files around them."""

import os
from contextlib import closing

import pytest

from tests.rigs.in_process import yurt_in_process
from tests.rigs.workspace import Workspace

pytestmark = pytest.mark.slow


def test_init_does_not_hide_a_file(work):
    (work / "yurt.yml").write_text("jobs: {a: {run: x}}")
    for flags in ((), ("-f", "./yurt.yaml")):
        done = yurt_in_process(work, "init", *flags)
        assert (done.returncode, "yurt.yml already exists" in done.stderr) == (2, True)
    assert not (work / "yurt.yaml").exists()
    assert "takes the place of ../yurt.yml" in work.shell("mkdir sub; cd sub; yurt init").stdout


def test_check_warns_and_reports_an_empty_glob(work):
    work.write("jobs: {a: {run: x, inputs: absent}}")
    done = yurt_in_process(work, "check")
    assert (done.returncode, done.stderr[:28]) == (0, "warning: yurt.yaml:1: inputs")
    work.write("jobs: {cc: {run: x, matrix: {f: {glob: '*.c'}}}, lint: {run: 'true'}}")
    done = yurt_in_process(work, "check")
    assert (done.returncode, "no file matches *.c" in done.stderr) == (2, True)
    assert work.run("lint").statuses == {"lint": "succeeded"}


def test_a_workspace_whose_path_is_no_text_is_refused_by_name(tmp_path):
    with closing(Workspace(tmp_path, os.fsdecode(b"caf\xe9"))) as work:
        done = work.yurt("exec", "--", "true")
    assert (done.returncode, r"caf\xe9, which is not UTF-8" in done.stderr) == (125, True)
