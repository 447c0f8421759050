import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rigs.jenkins_agents import GROOVY
from tests.rigs.needs import ROOT, need_programs
from yurt.base.units import GIB
from yurt.ci.jenkins.controller import is_build, job_of
from yurt.ci.jenkins.label import LabelRequest, key_for, parse_label, without_id
from yurt.ci.jenkins.queue import Labels
from yurt.config.load import parse_project
from yurt.model.constraints import Constraint

FILE = """
project: ci
vars: {tag: "14", mount: /a}
workers:
  cpp: {image: "cpp:${{ vars.tag }}", memory: 2GB, constraints: ["meta.zone == ci"]}
  host: {}
jenkins:
  {url: "http://ci", user: u, images: ["internal/*"], workers: [cpp], vars: {tag: ["1?"]}, constraints: ["meta.* == *"],
   services: {db: {image: pg, memory: 1GB, cpu: 1}}}
"""
PROJECT = parse_project(FILE, Path("yurt.yaml"), {})


def test_a_label_starts_from_a_worker_and_can_only_add_constraints():
    job = key_for(
        PROJECT,
        "yurt,worker=cpp,var.tag=15,memory=15GB,constraint=meta.zone%20==%20x,one_per_node=true,id=7",
        "job/a/job/7/12/",
    )
    assert (job.worker.image, job.worker.declared, job.worker.memory_max.size) == (
        "cpp:15",
        15 * GIB,
        16 * GIB,
    )
    assert [str(each) for each in job.worker.constraints] == ["meta.zone == ci", "meta.zone == x"]
    assert job.worker.one_per_node
    assert (
        job.name
        == key_for(PROJECT, job.name.split()[1] + ",id=8", "http://ci/jenkins/job/a/job/7/").name
    )


@pytest.mark.parametrize(
    ("label", "reason"),
    [
        *(
            (f"yurt,worker=cpp,{key}=x", f"cannot set '{key}'")
            for key in ("run", "env", "nomad", "volumes", "cgroup_v2_override", "pass_env")
        ),
        ("yurt,memory=1GB", "name an image or a worker"),
        ("yurt,worker=host", "not allowed"),
        ("yurt,image=other/js", "not allowed"),
        ("yurt,image=internal/../other", "not allowed"),
        ("yurt,image=--privileged", "not an image"),
        ("yurt,worker=cpp,var.mount=/", "not allowed"),
        ("yurt,worker=cpp,var.tag=999", "not allowed"),
        ("yurt,worker=cpp,constraint=node.pool==all", "not allowed"),
        ("yurt,worker=cpp,memory=17GB", "largest size allowed"),
        ("yurt,worker=cpp,memory_max=17GB", "largest size allowed"),
        ("yurt,worker=cpp,cpu=5", "allowed"),
        ("yurt,worker=cpp,memory=1GB,memory=2GB", "twice"),
        ("yurt,worker=cpp,memory=512", "512MB"),
        ("yurt,worker=cpp,service=other", "'other' is not allowed; allowed: db"),
        ("yurt,worker=cpp,service=db,memory=16GB", "allowed beside its services, 15 GiB"),
        ("yurt+worker=cpp+service=db+cpu=4", "5 CPU is more than"),
        ("yurt&&linux", "one word"),
    ],
)
def test_what_a_label_may_not_ask(label, reason):
    with pytest.raises(ValueError, match=reason):
        key_for(PROJECT, label, "job/a/1/")


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["worker", "image", "memory", "cpu", "var.tag", "constraint", ""]),
            st.sampled_from(["cpp", "1GB", "%00", "1%2C"]) | st.text(),
        )
    )
)
def test_any_label_is_refused_or_stays_within_the_limits(parts):
    try:
        worker = key_for(PROJECT, ",".join(["yurt", *map("=".join, parts)]), "job/a/1/").worker
    except ValueError:
        return
    assert worker.image.startswith(("cpp:1", "internal/"))
    assert worker.declared <= worker.memory_max.size <= 16 * GIB


@pytest.mark.parametrize(
    ("why", "label"),
    [
        ("There are no nodes with the label <L>", "L"),
        ("All nodes of label <L> are offline", "L"),
        ("<ours> is offline", "L"),
        ("Waiting for next available executor on <ours>", "L"),
        ("Waiting for next available executor on <L>", "L"),
        ("<n> doesn>t have label <L>; <m> is not accepting tasks", "L"),
        ("<ours> is reserved for jobs with matching label expression", "L"),
        ("<user> lacks permission to run on <ours>", "L"),
        ("Waiting for next available executor", None),
        ("Jenkins is about to shut down", None),
        ("Warte auf den nächsten freien Build-Prozessor", None),
    ],
)
def test_the_queues_reasons(why, label):
    said = []
    item = {
        "id": 1,
        "buildable": True,
        "why": why.translate({ord("<"): "\u2018", ord(">"): "\u2019"}),
        "task": {"url": "job/a/1/"},
    }
    assert [found for _, found in Labels(said.append).waiting([item], {"ours": "L"})] == (
        [label] if label else []
    )
    assert bool(said) == why.startswith("Warte")


@pytest.mark.parametrize(
    ("url", "job", "is_a_build"),
    [
        ("http://ci/x/job/a/job/7/", "job/a/job/7", False),
        ("job/a/job/7/12/", "job/a/job/7", True),
        ("job/job/1/", "job/job", True),
        ("http://ci/job/m/label=x/", "job/m/label=x", False),
        ("http://ci/job/m/./jdk=17,label=x/4/", "job/m/jdk=17,label=x", True),
    ],
)
def test_urls(url, job, is_a_build):
    assert (job_of(url), is_build(url)) == (job, is_a_build)


PIPELINE = """
def library = new GroovyShell(new Binding(
    agent: { 'agent' }, nonresumable: { 'nonresumable' },
    retry: { Map how, Closure body -> assert how.conditions.contains('agent'); how.count.times { body() } },
    node: { String label, Closure body -> println label; body() },
)).parse(new File(args[0]).text.replace('hudson.Abort', 'IO') + '\\n@interface NonCPS {}')
library.call(image: 'internal/js:14@sha256:0a', memory: '4 GB', cpu: 0.5, one_per_node: true, attempts: 2, services: ['db'],
             vars: [tag: 'a b,c=(\\u00e9)+%'], constraints: ['meta.size >= 2', 'meta.os != "x"']) { println 'ran' }
"""


@pytest.mark.slow
def test_the_labels_of_yurt_node_parse_back(tmp_path):
    need_programs("groovy")
    (script := tmp_path / "drive.groovy").write_text(PIPELINE)
    done = subprocess.run(
        [*GROOVY, script, ROOT / "jenkins/vars/yurtNode.groovy"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    first, ran, second, _ = done.stdout.splitlines()
    constraints = (Constraint("meta.size", ">=", "2"), Constraint("meta.os", "!=", "x"))
    assert parse_label(first) == LabelRequest(
        image="internal/js:14@sha256:0a",
        memory=4 * GIB,
        cpu=0.5,
        one_per_node=True,
        vars={"tag": "a b,c=(é)+%"},
        constraints=constraints,
        services=("db",),
    )
    assert (ran, first != second, without_id(first)) == ("ran", True, without_id(second))
