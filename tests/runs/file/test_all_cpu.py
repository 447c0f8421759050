"""`cpu: all`."""

from types import SimpleNamespace

import pytest

import yurt
from tests.rigs.results import log
from yurt.model.specs import WorkerSpec
from yurt.sizing.fit import why_unschedulable


def test_a_job_gets_the_capacity_less_what_its_services_reserve(run):
    result = run("""
        workers: {w: {cpu: all}}
        jobs:
          whole: {worker: w, run: echo $YURT_CPUS}
          own: {worker: w, cpu: 2, run: echo $YURT_CPUS}
          served: {worker: w, run: echo $YURT_CPUS, services: {s: {cpu: 1, run: sleep 60}}}
    """)
    assert [log(result, name) for name in ("whole", "own", "served")] == ["4\n", "2\n", "3\n"]


@pytest.mark.parametrize(
    "text",
    [
        "jobs: {a: {run: x, cpu: all, memory_per_cpu: 1GB}}",
        "jobs: {a: {run: x, services: {s: {run: x, cpu: all}}}}",
        "pools: {p: {run: x, cpu: all}}",
    ],
)
def test_it_is_refused_where_it_has_no_meaning(run, text):
    with pytest.raises(yurt.InputError, match=r"yurt.yaml:1: .*all'"):
        run(text)


def test_it_is_refused_on_a_cluster():
    nomad = SimpleNamespace(machine=None)
    assert "give a number of cores" in why_unschedulable(nomad, WorkerSpec().with_cpu("all"))
