"""Files that would not do what their authors meant, and how to say that it is meant."""

import json

import jsonschema
import pytest

from yurt.base.errors import InputError
from yurt.config.load import json_schema, parse_project


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("lint.sh", "check", "tool.py", "sub/first", "sub/second"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch(0o755)
    (tmp_path / "sub/python").symlink_to("/bin/sh")
    return lambda **top: parse_project(json.dumps(top), tmp_path / "yurt.yaml", {})


def job(load, keys):
    return load(jobs={"a": {"run": "x"} | keys}).jobs["a"]


COMMANDS = [
    ({"run": ["./lint.sh", "./absent.sh"]}, "one command"),
    ({"run": ["./check", "./tool.py"]}, "one command"),
    ({"run": ["./check", "make", "./lint.sh --fix"]}, "one command"),
    ({"run": ["make", "./lint.sh"]}, "one command"),
    ({"run": ["npm ci", "npm test"]}, "one command"),
    ({"run": ["pwd", "ls -l"]}, "one command"),
    ({"run": ["echo", "hi", ">", "out"]}, "'>' is only an argument"),
    ({"run": ["make", "-j4", "&&", "make", "test"]}, "'&&' is only an argument"),
    ({"run": ["cc", "-o", "out/$MATRIX_F"]}, "$MATRIX_F is not expanded"),
    ({"run": ["tool", "--out=$DIR/x"]}, "$DIR is not expanded"),
    ({"run": ["rm", "{a,$B}"]}, "$B is not expanded"),
    ({"run": ["rm", "${A:-a b}"]}, "is not expanded"),
    ({"run": ["curl", "-d", '{ "tag": "$TAG" }']}, "$TAG is not expanded"),
    ({"run": ["awk", "{print $NF}", "$FILE"]}, "$FILE is not expanded"),
    ({"run": "if [[ -f x ]]; then y; fi"}, "'shell: bash'"),
    ({"run": "cat <<-'E'\n\tit's\n\tE\nx && [[ -f y ]] || z"}, "'[[' is bash's"),
    ({"run": "# It's quiet.\nmake &>log"}, "'&>' is bash's"),
    ({"run": ["rm", "-rf", "~/cache"]}, "~ is not expanded"),
    ({"run": ["sh", "-c", "cc $1", "sh", "$FILE"]}, "$FILE is not expanded"),
    ({"shell": "bash", "run": "#!/usr/bin/python3\npass"}, "not its #! line"),
    ({"run": "\n#!/bin/bash\nx"}, "only at the very start"),
    ({"run": "# Build\n  #!/bin/bash\nx"}, "only at the very start"),
    ({"run": "# Folded into one line: make test\n"}, "only comments"),
    ({"env": {"OUT": "$HOME/out"}}, "env.OUT: $HOME is not expanded"),
    ({"env": {"PATH": "bin:${path}"}}, "under 'path'"),
    ({"env": {"A": "v${TAG:-1}"}}, "${TAG:-1}"),
    ({"env": {"A": "$$HOME"}}, "{literal: "),
    ({"env": {"A": "~/x"}}, "~ is not"),
    ({"env": {"J": "-j$(nproc)"}}, "$(nproc)"),
]


@pytest.mark.parametrize(("keys", "message"), COMMANDS)
def test_it_is_refused_in_a_job_a_pool_and_a_service(load, keys, message):
    keys = {"run": "x"} | keys
    for top in (
        {"jobs": {"a": keys}},
        {"pools": {"a": keys}},
        {"jobs": {"a": {"run": "x", "services": {"s": keys}}}},
    ):
        with pytest.raises(InputError, match=r"^yurt.yaml:1: ") as refusal:
            load(**top)
        assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"run": ["./first", "./second"], "dir": "sub"}, "one command"),
        ({"args": [], "run": "./clean.sh"}, "would not get them"),
        ({"args": [], "run": ["sh", "-ec", "./clean.sh"]}, "would not get them"),
        ({"args": [], "run": "x | awk '{print $1}'  # $@"}, "would not get them"),
        ({"args": ["a", "b"], "run": 'x "$1"'}, "would not get them"),
        ({"args": ["$HOME"], "run": 'x "$@"'}, "$HOME is not expanded"),
        ({"retry": [{"when": "exit", "env": {"A": "$B"}}]}, "$B is not expanded"),
        ({"matrix": {"include": ["a", "b"]}}, "list of combinations"),
        ({"matrix": {"n": [1], "exclude": {"glob": "*"}}}, "list of combinations"),
    ],
)
def test_it_is_refused_in_a_job(load, keys, message):
    with pytest.raises(InputError) as refusal:
        job(load, keys)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "keys",
    [
        {"run": ["python3", "x.py"]},
        {"run": ["python3", "./tool.py"]},
        {"run": ["sub/python", "./tool.py"]},
        {"run": ["./lint.sh", "sub/input.txt"]},
        {"run": ["./lint.sh", "--with", "./check"]},
        {"run": ["shellcheck", "./lint.sh", "./check"]},
        {"run": ["make", "test"]},
        {"run": ["echo", "hello world"]},
        {"run": ["git", "commit", "-m", "make it so"]},
        {"run": ["env", "bash", "-ec", "$CC x && y"]},
        {"run": ["cut", "-d", "|", "-f1"]},
        {"run": ["find", "-exec", "ls", "{}", ";"]},
        {"run": ["awk", "{print $1}"]},
        {"run": ["awk", "/x/ { n+=$NF } END {if (n) {print $NF}}"]},
        {"run": "grep [[:space:]] x; case $a in\n[[:digit:]]) echo [[ ;; esac"},
        {"run": "bash -c '[[ -f x ]] &>y'; bash -c \"x &>y\" # &>\nx &&>y; x & >y 2>&1"},
        {"run": 'a="$(bash -c "x &>y")"; echo \\&>y'},
        {"run": "bash <<END\n[[ -f x ]] &>y\nEND"},
        {"run": "#!/bin/bash\n[[ -f x ]]"},
        {"run": "[[ -f x ]]", "shell": "bash"},
        {"run": "x &>y", "shell": "sh"},
        {"run": ["/opt/My Tools/cc", "x"]},
        {"run": "cat >x <<END\n#!/bin/sh\nEND"},
        {"shell": "bash -euo pipefail", "run": "#!/usr/bin/env bash\na\nb"},
        {"env": {"A": "$5", "B": "^a$", "C": "a~/b"}},
        {"args": [], "run": 'echo "it\'s" "$@" "\'"'},
        {"args": ["a", "b"], "run": "for each; do x; done"},
        {"args": [], "run": "#!/usr/bin/python3\nmain()"},
        {"outputs": {"path": "x", "required": False}},
    ],
)
def test_it_is_accepted(load, keys):
    assert job(load, keys).command
    jsonschema.Draft7Validator(json_schema()).validate({"jobs": {"a": {"run": "x"} | keys}})


def test_a_check_may_not_use_bashs_syntax_either(load):
    with pytest.raises(InputError, match=r"write \[bash, -c"):
        job(load, {"services": {"s": {"run": "x", "ready": {"command": "up &>/dev/null"}}}})


@pytest.mark.parametrize(
    ("written", "script"),
    [
        ("\nmake\nmake test", None),
        ('"make\nmake test"', None),
        ("'make\nmake test'", None),
        ("cc \\\n-c a.c", None),
        ("&a\ncc\n-c a.c &&\nls\n| wc", "cc -c a.c && ls | wc"),
        ("make\n\nls", "make\nls"),
        ('"\ncc \\\na.c\\n\nls"', " cc a.c\n ls"),
        (">-\ncc\na.c", "cc a.c"),
    ],
)
def test_lines_are_joined_only_where_that_is_plainly_meant(tmp_path, written, script):
    text = "# \u00e9\u20ac\njobs:\n a:\n  run: " + written.replace("\n", "\n   ")
    if script:
        assert parse_project(text, tmp_path / "yurt.yaml", {}).jobs["a"].command[-1] == script
    else:
        with pytest.raises(InputError, match=r"'run: \|'.*'run: >'"):
            parse_project(text, tmp_path / "yurt.yaml", {})


def test_a_literal_and_a_placeholder_are_taken_as_they_are(load):
    words = ["./lint.sh", {"literal": "./check"}, {"literal": "&&"}, "${{ vars.v }}"]
    keys = {"run": words, "env": {"A": {"literal": "$ORIGIN"}}}
    top = {"vars": {"v": {"literal": "$HOME"}}, "jobs": {"a": keys}}
    found = load(**top).jobs["a"]
    assert found.command == ("./lint.sh", "./check", "&&", "$HOME")
    assert found.worker.env == {"A": "$ORIGIN"}
    jsonschema.Draft7Validator(json_schema()).validate(top)
    with pytest.raises(InputError, match="pass it with --var"):
        load(vars={"v": "$HOME"})


@pytest.mark.parametrize(
    ("shell", "words"),
    [
        ("bash", "bash -e"),
        ("/usr/bin/env zsh -o pipefail", "/usr/bin/env zsh -o pipefail -e"),
        ("bash +e", "bash +e"),
        ("bash -o errexit", "bash -o errexit"),
        ("python3", "python3"),
    ],
)
def test_a_named_shell_stops_at_the_first_error(load, shell, words):
    keys = {"run": "x", "shell": shell}
    project = load(
        shell=shell, jobs={"a": {"run": "x", "services": {"s": keys}}}, pools={"p": keys}
    )
    a = project.jobs["a"]
    commands = {a.command, a.worker.services["s"].command, project.pools["p"].member.command}
    assert commands == {(*words.split(), "-c", "x")}


def test_a_job_that_looks_like_a_template_must_be_meant(load):
    with pytest.raises(InputError, match="as 'x-base'"):
        load(jobs={".base": {"run": "x"}})
    assert load(jobs={".base": {"run": "x", "when": "success"}}).jobs
    assert load(jobs={".venv": {"run": "x"}, "a": {"run": "x", "needs": ".venv"}}).jobs


def test_every_pattern_of_a_matrix_must_match(load):
    project = load(jobs={"a": {"run": "x", "matrix": {"f": {"glob": ["*.py", "tpyo/*.py"]}}}})
    with pytest.raises(InputError, match=r"no file matches tpyo/\*.py; .* required: false"):
        project.select(["a"])


def test_an_input_must_match_if_only_inputs_are_sent(load):
    def check(inputs):
        project = load(jobs={"a": {"run": "x", "inputs": inputs}})
        return project.warnings_for(project.jobs.values(), sends_inputs=True)

    with pytest.raises(InputError, match="inputs of a: no file matches tpyo"):
        check(["check", "tpyo"])
    assert check(["check", {"path": "tpyo", "required": False}]) == []


def test_a_pool_cannot_be_deployed_without_its_inputs(load, tmp_path):
    inputs = ["app", {"path": "extra", "required": False}]
    project = load(pools={"p": {"run": "x", "inputs": inputs}})
    with pytest.raises(InputError, match=r"^yurt.yaml:1: inputs: 'app' matches nothing.*$"):
        project.check_deployable(project.pools["p"])
    (tmp_path / "app").touch()
    project.check_deployable(project.pools["p"])


def test_making_a_pattern_optional_repeats_no_job(load):
    optional = job(load, {"outputs": {"path": "x", "required": False}})
    assert optional.optional == ("x",)
    assert optional.fingerprint() == job(load, {"outputs": "x"}).fingerprint()


def test_a_matrix_value_is_escaped_in_its_jobs_name(load):
    matrix = {"v": ["x\ny", "x\\ny"], "include": [{"v": "a\tb"}]}
    jobs = load(jobs={"a": {"run": "x", "matrix": matrix}}).jobs
    assert {name: each.env["MATRIX_V"] for name, each in jobs.items()} == {
        r"a[v=x\ny]": "x\ny",
        r"a[v=x\ny]#2": "x\\ny",
        r"a[v=a\tb]": "a\tb",
    }
