"""examples/jenkins: the labels that its Jenkinsfile makes, and what its server does with them."""

import os
import subprocess

import pytest

import yurt
from tests.ci.jenkins.conftest import REAL
from tests.rigs.jenkins_agents import GROOVY
from tests.rigs.needs import ROOT, need_programs
from yurt.ci.jenkins.label import key_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(REAL, reason="it has a user of its own")]

PIPELINE = """
def steps = new Binding(
    agent: {}, nonresumable: {}, stage: { name, body -> body() }, retry: { how, body -> body() },
    node: { label, body -> println label; body() }, sh: { println it },
)
def library = new GroovyShell(steps).parse(new File(args[0]).text.replace('hudson.Abort', 'IO') + '\\n@interface NonCPS {}')
steps.yurtNode = { Map request, Closure body -> library.call(request, body) }
new GroovyShell(steps).evaluate(new File(args[1]).text)
"""


def test_the_example(site):
    need_programs("groovy")
    site.copy_example("jenkins")
    (site / "drive.groovy").write_text(PIPELINE)
    files = site / "drive.groovy", ROOT / "jenkins/vars/yurtNode.groovy", site / "Jenkinsfile"
    lint, script, test, _ = subprocess.check_output([*GROOVY, *files], text=True).splitlines()
    worker = key_for(yurt.load(site.path), test, "/job/a/").worker
    assert (worker.image, worker.declared, worker.cpu) == ("internal/js:14", 4 << 30, 2)

    site.env["PATH"] = f"{site.path}:{os.environ['PATH']}"  # For the stand-in's `java`.
    site.serve(f"--var=url={site.jenkins.url}")
    build = site.jenkins.outcome(site.jenkins.build("lint", lint, f"{script}; sleep 1"))
    assert (build["result"], "linting in 256 MB" in build["console"]) == ("SUCCESS", True)
    site.await_nothing_left()
