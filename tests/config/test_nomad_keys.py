"""Keys under `nomad:` that Nomad would ignore, and settings that cannot work."""

import pytest
import yaml

from yurt.base.errors import InputError
from yurt.config.keys.nomad_fields import canonical
from yurt.config.keys.nomad_keys import obstacle
from yurt.config.load import parse_project


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text: parse_project(text, tmp_path / "yurt.yaml", {})


def faults(load, nomad):
    try:
        load(f"jobs:\n  a: {{run: x, nomad: {{{nomad}}}}}")
    except InputError as error:
        return str(error).splitlines()
    return []


def group(keys):
    return f"TaskGroups: [{{{keys}}}]"


def task(keys):
    return group(f"Tasks: [{{{keys}}}]")


@pytest.mark.parametrize(
    ("nomad", "message"),
    [
        ("priorty: 70", "'priorty'; did you mean 'Priority'?"),
        ("node_pool: x", "did you mean 'NodePool'?"),
        ("Resources: {}", "put 'Resources' in TaskGroups[0].Tasks[0]"),
        ("Zzz: 1", "see the JSON job specification"),
        (
            task("Resources: {Device: [{Name: gpu}]}"),
            "'Device' in Resources; did you mean 'Devices'?",
        ),
        (task("resources: {memory: 1}"), "did you mean 'MemoryMB'?"),
        (group("Volumes: {any: {read_only: true}}"), "did you mean 'ReadOnly'?"),
        ("Constraints: [{attribute: x}]", "did you mean 'LTarget'?"),
    ],
)
def test_an_unknown_key_is_refused(load, nomad, message):
    (fault,) = faults(load, nomad)
    assert fault.startswith("yurt.yaml:2: nomad: Nomad would ignore the unknown key ")
    assert message in fault


def test_a_key_of_a_newer_nomad_is_passed_on_as_a_literal(load):
    project = load("jobs: {a: {run: x, nomad: {Newer: {literal: {Count: 2}}}}}")
    assert project.jobs["a"].worker.nomad == {"Newer": {"Count": 2}}


@pytest.mark.parametrize("section", ["workers", "pools"])
def test_the_keys_of_a_worker_or_a_pool_are_checked_too(load, section):
    with pytest.raises(InputError, match="unknown key 'priorty'"):
        load(f"{section}: {{a: {{nomad: {{priorty: 1}}}}}}")


def test_keys_below_one_in_snake_case_are_checked_too(load):
    found = faults(load, "task_groups: [{ephemeral_disk: {size: 5000}}]")
    assert {line.split("'")[-2] for line in found} == {"TaskGroups", "EphemeralDisk", "SizeMB"}


SIDECAR = "{Name: db, Driver: raw_exec, Lifecycle: {Hook: prestart, Sidecar: true}, Config: {command: db, args: [x]}, RestartPolicy: {Attempts: 3}}"


@pytest.mark.parametrize(
    "nomad",
    [
        "priority: 70, TASKGROUPS: [{ephemeraldisk: {sizemb: 1}}], Meta: {any_key: x}",
        "Periodic: null, Stop: false, Reschedule: {Attempts: 3}, TaskGroups: []",
        task(
            "Name: job, Config: {any_key: {x: 1}, entrypoint: [tini, --, /bin/sh]}, Env: {a_b: c}"
        ),
        group(f"Count: 1, Networks: [{{DynamicPorts: [{{Label: db}}]}}], Tasks: [{{}}, {SIDECAR}]"),
        task("Kind: connect-proxy:web"),
        group("Services: [{Name: web, Kind: api-gateway}]"),
        group("RestartPolicy: {Attempts: 0, Delay: 1}, ReschedulePolicy: {Unlimited: false}"),
        group("RestartPolicy: {Attempts: 2}, Tasks: [{RestartPolicy: {Attempts: 0}}]"),
    ],
)
def test_what_works_passes(load, nomad):
    assert faults(load, nomad) == []
    assert obstacle(yaml.safe_load(f"{{{nomad}}}")) is None


@pytest.mark.parametrize(
    ("nomad", "message"),
    [
        ("ID: mine", "nomad: 'ID' cannot be set; yurt depends on it"),
        ("namespace: x", "'Namespace' cannot be set; set NOMAD_NAMESPACE"),
        ("Job: {}", "put its keys directly under 'nomad'"),
        ("Periodic: {Enabled: false}", "'Periodic' cannot be set"),
        ("ParameterizedJob: {}", "dispatch"),
        ("Multiregion: {}", "one region"),
        ("Stop: true", "'Stop' cannot be set"),
        ("TaskGroups: [{}, {}]", "second task group"),
        ("TaskGroups: {Count: 1}", "must be a list"),
        (group("Tasks: null"), "must be a list"),
        (group("count: 0"), "'Count' must be 1"),
        (
            task("Name: db, Config: {command: db}"),
            "cannot be renamed; to add a task, put it second",
        ),
        (task("Config: {command: x}"), "'command' cannot be set"),
        (task("Config: {args: []}"), "'args' cannot be set"),
        (task("Config: {entrypoint: [/init]}"), "'entrypoint' cannot be set"),
        (task("Config: null"), "must be an object"),
        (task("RestartPolicy: {Attempts: 1}"), "use 'retry'"),
        (group("RestartPolicy: {Mode: delay}"), "cannot allow restarts"),
        (group("RestartPolicy: null"), "cannot allow restarts"),
        (group("ReschedulePolicy: {Attempts: 1}"), "cannot allow reschedules"),
        (group("ReschedulePolicy: {Unlimited: true}"), "cannot allow reschedules"),
    ],
)
def test_what_cannot_work_is_an_obstacle(load, nomad, message):
    assert message in (found := obstacle(yaml.safe_load(f"{{{nomad}}}")))
    project = load(f"jobs:\n  a: {{run: x, nomad: {{{nomad}}}}}")
    assert errors_of(project) == [f"yurt.yaml:2: {found}"]


def errors_of(project):
    with pytest.raises(InputError) as raised:
        project.check_whole()
    return str(raised.value).splitlines()


def test_each_is_said_once_at_the_line_that_sets_it(load):
    project = load(
        """\
workers:
  w:
    nomad:
      Priority: 1
      Stop: true
      TaskGroups:
        - Count: 2
jobs:
  a:
    run: x
    worker: w
    matrix: {n: [1, 3]}
    nomad:
      Stop: false
      TaskGroups: [{Count: "${{ matrix.n }}"}]
  b: {run: x, worker: w, nomad: {stop: false, TaskGroups: [{Name: x}]}}
pools:
  p: {run: x, nomad: {Type: system}}
"""
    )
    assert [line.split(":")[1] for line in errors_of(project)] == ["7", "15", "18"]


def test_a_worker_that_only_jenkins_uses_is_checked(load):
    project = load(
        "workers:\n  w: {nomad: {Stop: true}}\njenkins: {url: 'http://ci', user: u, workers: [w]}"
    )
    assert len(errors_of(project)) == 1


def test_only_the_keys_of_nomads_own_objects_are_respelt():
    given = {
        "meta": {"name": "x"},
        "taskgroups": [{"volumes": {"name": {"type": "host"}}}],
        "TaskGroups": [{"count": 1}],
    }
    assert canonical(given) == {
        "Meta": {"name": "x"},
        "TaskGroups": [{"Volumes": {"name": {"Type": "host"}}, "Count": 1}],
    }


def test_check_refuses_an_obstacle_and_a_local_run_does_not(work):
    work.write("jobs:\n  a:\n    run: 'true'\n    nomad:\n      Priority: 1\n      Periodic: {}")
    checked, result = work.yurt("check"), work.run()
    assert (checked.returncode, result.code) == (2, 0), result
    assert "yurt.yaml:6: nomad: 'Periodic' cannot be set" in checked.stderr
