"""Reports for CI systems, and completion."""

import re
import subprocess
from xml.etree import ElementTree

import pytest

from tests.rigs.in_process import yurt_in_process
from tests.rigs.stored import StoredRun
from tests.rigs.workspace import YURT, hog
from yurt.base.errors import InputError
from yurt.cli import reports
from yurt.model.reasons.reason import Why
from yurt.model.states import Status
from yurt.server.views import report
from yurt.store.store import Store


def test_junit_and_the_report(work):
    work.jobs(
        good={"run": "echo fine"},
        bad={
            "run": r"printf '\033[31m<b>boom</b>\0\n'; exit 3",
            "retry": [{"when": 3, "attempts": 2}],
        },
        after={"needs": "bad", "run": "true"},
    )
    assert work.yurt("run", "--junit=out/junit.xml", "--report=out/report.html").returncode == 1
    suite = ElementTree.parse(work / "out/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    failure = suite.find("testcase[@name='bad']/failure")
    assert (failure.get("message"), failure.text) == (
        "exit 3; rule 1: all 2 tries are spent",
        "<b>boom</b>",
    )
    page = (work / "out/report.html").read_text()
    assert "&lt;b&gt;boom" in page
    assert "light-dark(" in page
    assert not any(word in page for word in ("src=", "<b>"))
    assert page.count("href=") == page.count('href="#')
    yurt_in_process(work, "show", "--report=again.html")
    assert (work / "again.html").read_text() == page


def test_the_report_says_when_advice_is_above_memory_max(work):
    work.jobs(a={"memory": "20MB", "memory_max": "30MB", "run": hog(60, "sleep 5")})
    assert work.yurt("run", "--report=report.html").returncode == 1
    assert "Raise its <code>memory_max</code> of 30 MiB" in (work / "report.html").read_text()


@pytest.mark.parametrize("path", ["/proc/report", "file/report", "x" * 300, "nowhere", "."])
def test_a_path_that_cannot_be_written_is_refused(tmp_path, path):
    (tmp_path / "file").touch()
    (tmp_path / "nowhere").symlink_to("missing/report")
    with pytest.raises(InputError, match=re.escape(f"cannot write {tmp_path / path}")):
        reports.prepare(tmp_path / path)


@pytest.mark.parametrize("path", ["yurt.yaml/report", "."])
def test_a_bad_path_is_refused_before_the_run(work, path):
    work.jobs(a={"run": "touch ran"})
    done = yurt_in_process(work, "run", f"--report={path}")
    assert (done.returncode, path in done.stderr, (work / "ran").exists()) == (2, True, False)


def test_a_report_that_is_short_of_room_keeps_every_job_and_every_failures_log(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(report, "PAGE_BYTES", 70_000)
    with Store(tmp_path) as store:
        run = StoredRun(store)
        for n in range(20):
            run.add(name := f"m[n={n}]", family="m")
            ending = (Status.SUCCEEDED,) if n < 10 else (Status.FAILED, Why.NOT_RETRIED)
            lines = [*range(1, 5001), f"end of {n}", ""]
            run.end(name, 0, 1, *ending, output="\n".join(map(str, lines)))
        store.runs.finish(run.id, Status.FAILED, 1)
        page = report.report_of(store, run.result())
    assert len(page.encode()) < 70_000
    assert [n for n in range(20) if f"m[n={n}]<td>" in page] == list(range(20))
    assert [n for n in range(20) if f"5000\nend of {n}\n" in page] == list(range(10, 20))


def test_completion_in_bash(work):
    work.jobs(build={"run": "true"}, bundle={"run": "true"}, test={"run": "true"})
    script = f'eval "$({YURT} completion bash)"; COMP_WORDS=(yurt run bu); COMP_CWORD=2; _yurt_completion {YURT}; echo "${{COMPREPLY[@]}}"'
    assert (
        subprocess.run(
            ["bash", "-c", script], cwd=work.path, env=work.env, capture_output=True, text=True
        ).stdout
        == "build bundle\n"
    )
