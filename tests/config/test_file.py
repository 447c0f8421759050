import re
import textwrap
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import yurt
from tests.rigs.needs import ROOT
from yurt.base.faults import Faults
from yurt.base.units import GIB, MIB
from yurt.config.document.kinds import Scope
from yurt.config.load import json_schema

FULL = """\
project: shop
vars: {tag: "14", image: "js:${{ vars.tag }}"}
x-shared: &shared {timeout: 10m, env: {A: no}}
workers:
  js: {image: "${{ vars.image }}", memory: 2GB, env: {B: 3.10, C: base}, pass_env: [TOKEN]}
  big: {extends: js, cpu: 4, memory: 15GB, constraints: ["meta.class == build"], one_per_node: true}
jobs:
  build:
    worker: big
    memory_max: 24GB
    env: {C: café}
    run: |
      make -j"$YURT_CPUS"
      echo done
    outputs: [dist/]
  test:
    <<: *shared
    needs: build
    matrix: {node: [20.10, 22]}
    image: node:${{ matrix.node }}
    memory_per_cpu: 1GB
    cpu: 500m
    run: [npm, test, "${{ matrix.node }}"]
    retry:
      - {when: [oom, 50660, 130-145], attempts: 4, memory: +2GB}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, **vars):
        data = textwrap.dedent(text).encode() if isinstance(text, str) else text
        (tmp_path / "yurt.yaml").write_bytes(data)
        return yurt.load(vars=vars)

    return load


def faults(load, text, **vars):
    with pytest.raises(yurt.InputError) as caught:
        load(text, **vars)
    return str(caught.value).splitlines()


def test_workers_extend_and_the_job_wins(load):
    worker = load(FULL, tag="15").jobs["build"].worker
    assert (worker.image, worker.declared, worker.cpu) == ("js:15", 15 * GIB, 4)
    assert worker.env == {"B": "3.10", "C": "café"}
    assert worker.pass_env == ("TOKEN",)
    assert worker.memory_cap(4, 100 * GIB) == 24 * GIB
    assert worker.one_per_node == "worker big"


def test_a_matrix_keeps_values_as_typed(load):
    project = load(FULL)
    assert list(project.jobs) == ["build", "test[node=20.10]", "test[node=22]"]
    job = project.jobs["test[node=20.10]"]
    assert job.command == ("npm", "test", "20.10")
    assert job.env == {"VAR_TAG": "14", "VAR_IMAGE": "js:14", "MATRIX_NODE": "20.10"}
    assert (job.worker.image, job.worker.env, job.timeout) == ("node:20.10", {"A": "no"}, 600)
    assert job.worker.declared == 512 * MIB
    assert job.worker.memory_cap(0.5, 100 * GIB) == 2 * GIB
    assert project.outputs_before(job) == ("dist",)


def test_a_matrix_over_files(load, tmp_path):
    for name in ("b.c", "a b.c", "lib/é.c", "lib/x_test.c", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    text = "jobs: {cc: {run: x, matrix: {file: {glob: '**/*.c', exclude: [lib/*_test.c]}}}}"
    assert [job.env["MATRIX_FILE"] for job in load(text).jobs.values()] == [
        "a b.c",
        "b.c",
        "lib/é.c",
    ]
    jsonschema.validate(yaml.safe_load(text), json_schema())
    assert "outside the workspace" in faults(load, text.replace("**/", "../"))[0]


@given(
    st.lists(
        st.sampled_from(
            ["${{", "}}", "{", "}", "$", " ", "vars.", "matrix.", "a", "b", "é", "\\1", "\n"]
        )
    )
)
def test_a_placeholder_is_filled_once_or_refused(parts):
    scope = Scope(
        Faults(Path("yurt.yaml")), Path(), {"a": "${{ vars.b }}\\1", "b": "B"}, {"a": "M"}
    )
    try:
        filled = scope.fill(text := "".join(parts))
    except ValueError as error:
        assert "placeholder" in str(error) or "unknown" in str(error)  # noqa: PT017
    else:
        assert "B" not in filled
        assert filled.count("${{") == len(re.findall(r"\$\{\{\s*vars\.a\s*\}\}", text))
        assert filled == text or "${{" in text


def test_selecting_a_job_brings_what_it_needs(load):
    project = load(FULL)
    assert [job.name for job in project.select(["test[node=22]"])] == ["build", "test[node=22]"]
    assert len(project.select(["test"])) == 3
    with pytest.raises(yurt.InputError, match="did you mean 'build'"):
        project.select(["biuld"])


@pytest.mark.parametrize(
    "saved",
    [
        FULL.encode("utf-8-sig"),
        FULL.replace("\n", "\r\n").encode(),
        FULL.replace("\n", "\r\n").encode("utf-16"),
        FULL.encode("utf-16-be"),
        f"%YAML 1.1\n---\n{FULL}...\n".encode(),
        f"---\n{FULL}---\n".encode(),
        FULL.rstrip().encode(),
        FULL.replace("\n", "\r").encode(),
        FULL.replace("15GB", "15 gib")
        .replace("24GB", "24\u00a0G")
        .replace("10m", "10 MIN")
        .replace("500m", "500 m")
        .encode(),
    ],
    ids=[
        "bom",
        "crlf",
        "utf-16",
        "utf-16-unmarked",
        "markers",
        "empty-second-document",
        "no-last-newline",
        "cr",
        "odd-units",
    ],
)
def test_the_same_however_it_is_saved(load, saved):
    def prints(project):
        return [job.fingerprint() for job in project.jobs.values()]

    assert prints(load(saved)) == prints(load(FULL))


def test_all_faults_are_reported_together(load):
    assert faults(
        load,
        """\
        workers:
          base: {memory: 512}
        jobs:
          a:
            run: echo ${{ vars.tag }}
            memroy: 1GB
            needs: [b, bild]
          b:
            run: x
            run: y
            needs: a
            env: {X: "${{ vars.nope }}"}
            worker: bsae
          build: {}
        """,
    ) == [
        "yurt.yaml:2: memory: '512' has no unit; did you mean 512MB?",
        'yurt.yaml:5: run: ${{ vars.tag }} is not filled in inside a script; read "$VAR_TAG" instead',
        "yurt.yaml:6: unknown key 'memroy'; did you mean 'memory'?",
        "yurt.yaml:7: needs: unknown job 'bild'; did you mean 'build'?",
        "yurt.yaml:7: needs: a cycle, a -> b -> a; remove one of these links",
        "yurt.yaml:10: duplicate key 'run', first on line 9; rename or remove one",
        "yurt.yaml:12: env.X: unknown var 'nope'; none is defined",
        "yurt.yaml:13: unknown worker 'bsae'; did you mean 'base'?",
        "yurt.yaml:14: job build: 'run' is missing; add it",
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("memory: 1GB, memory_per_cpu: 1GB", "both set"),
        ("memory: 2GB, memory_max: 1GB", "memory_max (1 GiB) is below memory (2 GiB)"),
        ("memory: 1KB", "too small"),
        ("cpu: 0", "out of range"),
        ("timeout: 10", "did you mean 10s"),
        ("pids_max: -1", "whole number"),
        ("one_per_node: yes", "neither true nor false"),
        ("env: [A]", "expected a mapping"),
        ("env: {a-b: c}", "not a variable's name"),
        ("matrix: {n: []}", "no values"),
        ("matrix: {n: [1, 1]}", "listed twice"),
        ("matrix: {a-b: [1], a_b: [2]}", "both $MATRIX_A_B"),
        ("matrix: {n: [1]}, image: 'x:${{ matrix.m }}'", "unknown matrix key 'm'"),
        ("image: '${{ vars.x'", "not closed"),
        ("image: ${{ vars.x }}", "in quotes"),
        ("constraints: [linux]", "LEFT OP RIGHT"),
        ("constraints: ['meta.a regex b']", "did you mean 'regexp'"),
        ("cgroup_v2_override: a/../../b", "leaves the cgroup hierarchy"),
        ("cgroup_v2_override: a, cgroup_v1_override: {pids: b}", "both set"),
        ("cgroup_v2_override: a, image: b", "cannot have a cgroup override"),
        ("cgroup_v1_override: {memroy: b}", "did you mean 'memory'"),
        ("outputs: [../x]", "outside the workspace"),
        ("needs: a", "a cycle, a -> a"),
        ("retry: 3", "expected a rule"),
        ("retry: [{attempts: 3}]", "'when' is missing"),
        ("retry: [{when: [timout]}]", "did you mean 'timeout'"),
        ("retry: [{when: [9-1]}]", "did you mean 1-9"),
        ("retry: [{when: oom, attempts: 0}]", "from 1 up"),
        ("retry: [{when: oom, memory: x0.5}]", "factor above 1"),
        ("retry: [{when: oom, memory: +2}]", "has no unit"),
        ("retry: [{when: oom, memory: [2GB, 1GB]}]", "must rise"),
        ("retry: [{when: oom, wait: {curve: square, base: 1s}}]", "did you mean 'squared'"),
        ("retry: [{when: oom, modifier: absent}]", "no installed package offers 'absent'"),
    ],
)
def test_a_fault_names_its_cause(load, keys, message):
    (fault,) = faults(load, f"jobs:\n  a: {{run: x, {keys}}}\n")
    assert fault.startswith("yurt.yaml:2: ")
    assert message in fault


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"jobs:\n\ta: {run: x}\n", "yurt.yaml:2: a tab"),
        (b"", "yurt.yaml:1: expected 'jobs:'"),
        (b"jobs:\n  a: {run: caf\xe9}\n", "yurt.yaml:2: this is not valid UTF-8"),
        (b"jobs:\n  a: {run: \x01}\n", "yurt.yaml:2: the control character U+0001"),
        (b"jobs:\n  a:\n    run: ! grep x y\n", "yurt.yaml:3: '!' is read as a YAML tag"),
        (b"```yaml\njobs: {}\n```\n", "yurt.yaml:1: not valid YAML: ``` belongs to Markdown"),
        (b"jobs: {}\n---\njobs: {}\n", "yurt.yaml:3: a second YAML document"),
        (b"jobs: &a {b: *a}\n", "no anchor &a is complete"),
        (b"workers: {a: {extends: b}, b: {extends: a}}\n", "a cycle: a -> b -> a"),
        (b"x-a: " + b"[" * 100_000, "nest"),
        (b"x-a: " + b"[" * 60 + b"]" * 60, "nested deeper"),
        (
            b"x-0: &a0 [x]\n"
            + b"".join(b"x-%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)),
            "once aliases are expanded",
        ),
        (
            b"x-a: &a [0,1,2,3,4,5,6,7,8,9]\njobs: {a: {run: x, matrix: {a: *a, b: *a, c: *a, d: *a, e: *a, f: *a}}}",
            "1,000,000 jobs are over the limit",
        ),
        (
            b"x-a: &a [0,1,2,3,4,5,6,7,8,9]\nx-m: &m {run: x, matrix: {a: *a, b: *a, c: *a, d: *a, e: *a}}\njobs: {a: *m, b: *m, c: *m}",
            "more jobs than the limit of 250,000",
        ),
        (
            b"vars:\n  v0: x\n"
            + b"".join(b"  v%d: ${{vars.v%d}}${{vars.v%d}}\n" % (n + 1, n, n) for n in range(60)),
            "yurt.yaml:23: vars.v21: its placeholders stand for more than the limit of 1 MiB",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read(load, text, message):
    (fault,) = faults(load, text)
    assert message in fault


def test_an_undeclared_var_is_refused(load):
    assert "did you mean 'tag'" in faults(load, FULL, tga="1")[0]


def test_the_schema_agrees_with_the_reader():
    validator = jsonschema.Draft7Validator(json_schema())
    validator.check_schema(json_schema())
    for text in [FULL, *(path.read_text() for path in ROOT.glob("examples/*/yurt.yaml"))]:
        validator.validate(yaml.safe_load(text))
    for wrong in ({"memroy": "1GB"}, {"memory": 512}, {"retry": [{"attempts": 2}]}):
        assert not validator.is_valid({"jobs": {"a": {"run": "x", **wrong}}})
