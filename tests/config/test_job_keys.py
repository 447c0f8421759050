"""Matrices, the keys that order jobs, and hints for those of other tools."""

import jsonschema
import pytest
import yaml

from yurt.base.errors import InputError
from yurt.config.load import json_schema, parse_project


@pytest.fixture
def load(tmp_path):
    return lambda text: parse_project(text, tmp_path / "yurt.yaml", {})


@pytest.mark.parametrize(
    ("matrix", "names"),
    [
        ("{p: [1, 2], d: [x, y], exclude: [{p: 1, d: y}], include: [{d: x, p: 3}, {p: 2, d: x}]}", "p=1,d=x p=2,d=x p=2,d=y p=3,d=x"),
        ("{p: [1, 2], d: [x, y], exclude: [{p: 1}]}", "p=2,d=x p=2,d=y"),
        ("{include: [{p: 1, d: x}, {p: 2, d: y}]}", "p=1,d=x p=2,d=y"),
        ("{p: [1], include: [], exclude: []}", "p=1"),
    ],
)  # fmt: skip
def test_combinations(load, matrix, names):
    text = f"jobs: {{a: {{run: x, matrix: {matrix}}}}}"
    assert list(load(text).jobs) == [f"a[{each}]" for each in names.split()]
    jsonschema.validate(yaml.safe_load(text), json_schema())


def test_a_slice_may_be_needed(load):
    project = load(
        "jobs: {a: {run: x, matrix: {p: [1, 2], d: [x, 'y,z']}}, b: {needs: ['a[d=y,z]']}}"
    )
    assert project.jobs["b"].needs == ("a[p=1,d=y,z]", "a[p=2,d=y,z]")


@pytest.mark.parametrize(
    ("outputs", "axis", "is_late"),
    [
        ("parts/", "glob: 'parts/*.csv'", True),
        ("'parts/*.csv'", "glob: 'parts/*'", True),
        ("'{a,parts}/1/x'", "glob: 'parts/**'", True),
        ("list", "lines: list", True),
        ("parts/", "glob: 'parts/*', late: false", False),
        ("build/", "glob: '**/*.c'", False),
        ("'parts/*.log'", "glob: 'parts/*.csv'", False),
        ("other", "glob: 'parts/*', late: true", True),
    ],
)
def test_which_matrix_is_late(load, outputs, axis, is_late):
    jobs = f"a: {{run: x, outputs: [{outputs}]}}, b: {{needs: a}}, c: {{needs: b, run: x, matrix: {{f: {{{axis}}}}}}}"  # fmt: skip
    assert bool(load(f"jobs: {{{jobs}}}").late) == is_late


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("script: [make]", "under 'run: |'"),
        ("steps: [{run: make}]", "under 'run: |'"),
        ("cmds: [make]", "under 'run: |'"),
        ("run: x, deps: [b]", "under 'needs'"),
        ("run: x, artifacts: {paths: [b]}", "under 'outputs'"),
        ("run: x, variables: {A: b}", "under 'env'"),
        ("run: x, stage: test", "order jobs with 'needs'"),
        ("run: x, runs-on: ubuntu", "name a 'worker'"),
        ("run: x, cache: {paths: [b]}", "write 'cache: true'"),
        ("run: x, outputs: ['!a']", "also name the folder that holds them"),
        ("run: x, inputs: [a, '!../b']", "outside the workspace"),
        ("run: x, when: on_failure", "did you mean 'failure'"),
        ("run: x, when: failure", "under 'needs' or 'after'"),
        ("run: x, after: c", "after: unknown job 'c'"),
        ("run: x, after: a", "a cycle"),
        ("run: x, dir: ../b", "outside the workspace"),
        ("run: x, path: '$PATH:bin'", "is not one folder"),
        ("needs: b, memory: 1GB", "'run' is missing"),
        ("needs: []", "'run' is missing"),
        ("run: x, matrix: {p: [1], exclude: [{p: 2}]}", "p is never '2'"),
        ("run: x, matrix: {p: [1], exclude: [{p: 1}]}", "leaves out every combination"),
        ("run: x, matrix: {p: [1], d: [1], include: [{p: 2}]}", "'d' is missing"),
        ("run: x, matrix: {p: [1], include: [{p: 2, q: 1}]}", "unknown matrix key 'q'"),
    ],
)
def test_a_fault_has_one_line_that_says_what_to_write(load, keys, message):
    with pytest.raises(InputError) as raised:
        load(f"jobs: {{a: {{{keys}}}, b: {{run: x}}}}")
    (line,) = str(raised.value).splitlines()
    assert message in line


def test_the_schema_has_every_key(load):
    text = """
        {env: {A: b}, shell: bash -e, env_file: [{path: .env, required: false}], path: bin, default: [all],
         jobs: {all: {needs: [a], description: All},
                a: {run: 'x "$@"', args: [-v], dir: src, path: [bin], env_file: .env, after: [b], when: always,
                    allow_failure: true, max_parallel: 2, lock: [db], cache: true, inputs: [],
                    matrix: {f: {lines: list, late: true}, g: {glob: "*", late: true}}},
                b: {run: x}}}
    """
    load(text)
    jsonschema.validate(yaml.safe_load(text), json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"jobs": {"a": {"memory": "1GB"}}}, json_schema())
