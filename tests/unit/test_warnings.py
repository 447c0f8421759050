"""Files that are valid, but would not do what was meant."""

import json

import pytest

from yurt.spec.load import parse_project


@pytest.fixture
def warnings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"lint.sh": "exit 0", "check": "exit 0", "wrapper.sh": 'exec "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")

    def warnings(text):
        project = parse_project(text, tmp_path / "yurt.yaml", {})
        return project.warnings_for(project.jobs.values(), project.pools)

    return warnings


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"run": ["./lint.sh", "./test.sh"]}, "one command"),
        ({"run": ["./check", "./check", "make test"]}, "one command"),
        ({"run": ["make", "make test"]}, "one command"),
        ({"run": ["npm ci", "npm test"]}, "one command"),
        ({"run": ["pytest", "ruff check ."]}, "one command"),
        ({"run": ["echo", "hi", ">", "out"]}, "'>' is only an argument"),
        ({"run": ["cc", "--out=$MATRIX_F"]}, "$MATRIX_F is not expanded"),
        ({"shell": "bash", "run": "false\necho on"}, "write 'bash -e'"),
        ({"shell": "/usr/bin/env zsh -o pipefail", "run": "a; b"}, "goes on"),
        ({"shell": "dash", "run": "for f in *; do cc $f; done"}, "goes on"),
        ({"shell": "bash", "run": "# set -e\nif a; then b; fi\nc"}, "goes on"),
        ({"shell": "bash -e", "run": "#!/usr/bin/python3\npass"}, "#! line is ignored"),
        ({"run": "\n#!/bin/bash\nx"}, "only at the very start"),
        ({"env": {"OUT": "$HOME/out"}}, "env.OUT: $HOME is not expanded"),
        ({"env": {"PATH": "bin:${path}"}}, "${path}"),
        ({"env": {"A": "v${TAG:-1}"}}, "${TAG:-1}"),
        ({"env": {"A": "~/x"}}, "~ is not"),
        ({"env": {"J": "-j$(nproc)"}}, "$(nproc)"),
    ],
)
def test_it_is_warned_of(warnings, keys, message):
    (warning,) = warnings(f"jobs:\n  a: {json.dumps({'run': 'x'} | keys)}")
    assert warning.startswith("yurt.yaml:2: ")
    assert message in warning


@pytest.mark.parametrize(
    "keys",
    [
        {"run": ["python3", "x.py"]},
        {"run": ["./lint.sh", "input.txt"]},
        {"run": ["./wrapper.sh", "./lint.sh"]},
        {"run": ["shellcheck", "./lint.sh", "./wrapper.sh"]},
        {"run": ["rm", "./lint.sh"]},
        {"run": ["make", "test"]},
        {"run": ["git", "commit", "-m", "make it so"]},
        {"run": ["hyperfine", "make a", "make b"]},
        {"run": ["sh", "-c", "$CC x && y"]},
        {"run": ["cut", "-d", "|", "-f1"]},
        {"run": ["/opt/My Tools/cc", "x"]},
        {"shell": "bash", "run": "# Build\nmake \\\n  all &&\n  make test | tee 'a;b'\n"},
        {"shell": "bash", "run": "set -euo pipefail\na\nb"},
        {"shell": "bash", "run": "cd x || exit\nX=1\ncat <<END\na\nb\nEND\n"},
        {"shell": "bash", "run": "if a; then\n b\nelse\n c\nfi"},
        {"shell": "bash -euo pipefail", "run": "#!/usr/bin/env bash\na\nb"},
        {"shell": "bash -o errexit", "run": "a\nb"},
        {"shell": "bash +e", "run": "a\nb"},
        {"shell": "python3", "run": "a\nb"},
        {
            "env": {
                "A": "$5",
                "B": "^a$",
                "C": "pa$$WORD",
                "D": "$2b$10$ABC.x",
                "PS4": "$LINENO",
                "E": "-rpath,$ORIGIN",
            }
        },
        {"env": {"A": "${{ matrix.v }}"}, "matrix": {"v": ["$HOME"]}},
    ],
)
def test_it_is_no_cause_for_a_warning(warnings, keys):
    assert warnings(f"jobs:\n  a: {json.dumps({'run': 'x'} | keys)}") == []


def test_each_is_said_once_at_its_own_line(warnings):
    found = warnings(
        """\
vars: {out: $HOME}
workers:
  w: {env: {A: $A}}
jobs:
  .template: {run: x}
  .venv: {run: x}
  a: {run: x, worker: w, needs: .venv, matrix: {n: [1, 2]}}
  b: {run: x, worker: w}
pools:
  p: {shell: bash, run: "a; b"}
"""
    )
    assert [line.split()[:2] for line in found] == [
        ["yurt.yaml:1:", "vars.out:"],
        ["yurt.yaml:3:", "env.A:"],
        ["yurt.yaml:5:", "job"],
        ["yurt.yaml:10:", "shell:"],
    ]
