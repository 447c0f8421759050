"""Reports for CI systems, and completion."""

import subprocess
from xml.etree import ElementTree

from tests.rigs.workspace import YURT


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
    assert not any(word in page for word in ("href=", "src=", "<b>"))
    work.yurt("show", "--report=again.html")
    assert (work / "again.html").read_text() == page


def test_completion_in_bash(work):
    work.jobs(build={"run": "true"}, bundle={"run": "true"}, test={"run": "true"})
    script = f'eval "$({YURT} completion bash)"; COMP_WORDS=(yurt run bu); COMP_CWORD=2; _yurt_completion {YURT}; echo "${{COMPREPLY[@]}}"'
    assert (
        subprocess.run(
            ["bash", "-c", script], cwd=work.path, env=work.env, capture_output=True, text=True
        ).stdout
        == "build bundle\n"
    )
