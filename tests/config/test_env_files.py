"""Env files, which are read as Docker Compose reads them."""

import os
import shutil
import subprocess

import pytest

from yurt.base.errors import InputError
from yurt.config.env_files import EnvFileReader
from yurt.engines.masking import masker_for
from yurt.model.jobs import EnvFile, Job
from yurt.model.odd_variables import odd_names, through_a_shell, under_plain_names
from yurt.model.scripts import DEFAULT_SHELL
from yurt.model.secret_values import is_secret_name
from yurt.model.specs import WorkerSpec


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"SET": "set", "EMPTY": "", "API_TOKEN": "callers-token"})

    def read(*texts, say=pytest.fail, **env):
        for index, text in enumerate(texts):
            (tmp_path / f"{index}.env").write_text(text)
        files = tuple(EnvFile(f"{index}.env") for index in range(len(texts)))
        job = Job(name="a", family="a", command=(), worker=WorkerSpec(env=env), env_files=files)
        return EnvFileReader(tmp_path, say).env_of(job)

    return read


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("$SET/${SET}x", "set/setx"),
        ("${EMPTY:-d} ${EMPTY-d} ${NO-d}", "d  d"),
        ("${EMPTY:+r} ${EMPTY+r} ${NO+r}.", " r ."),
        ("${NO:-${NO:-$SET}-{x}}y", "set-{x}y"),
        ("${SET:?} ${EMPTY?}${SET:-${NO?}}", "set set"),
        ("$$SET $5 a$", "$SET $5 a$"),
        (r"a\nb#c  d # comment", r"a\nb#c  d"),
        (" # comment", ""),
        ("#fff", "#fff"),
        (r'"a\n\t\"\\n\$SET \0101 \q $SET" # c', 'a\n\t"\\n$SET A \\q set'),
        (r"'$SET \n \\ it\'s $$'", r"$SET \n \\ it's $$"),
        ('"two\r\n# lines"', "two\n# lines"),
    ],
)
def test_a_value(read, written, value):
    assert read(f"A={written}\nB=1").values == {"A": value, "B": "1"}


def test_the_forms_of_a_line(read):
    text = "# c\n export A = 1\nB: 2\napp.url=3\nmy-flag[0]=4\nSET\nNO\nexport=5"
    wanted = {"A": "1", "B": "2", "app.url": "3", "my-flag[0]": "4", "SET": "set", "export": "5"}
    assert read(text).values == wanted


def test_a_reference_gives_what_the_job_gets(read):
    first = "EARLY=$SET $DB\nSET=file\nOWN=file\nDB=prod\nLATE=$SET $OWN $DB"
    found = read(first, "DB=test\nDB", OWN="env").values
    assert (found["EARLY"], found["LATE"], found["DB"]) == ("file test", "file env test", "test")


def test_a_reference_to_the_lines_own_name_gives_the_value_before_it(read):
    found = read("SET=${SET:-default}\nNO=${NO:-default}\nF=first", "F=${F}+\nA=$SET $NO $F")
    assert found.values["A"] == "set default first+"


def test_a_chain_of_references_may_be_long_only_backwards(read):
    lines = ["V0=x", *(f"V{n + 1}=$V{n}" for n in range(1000))]
    assert read("\n".join(lines)).values["V1000"] == "x"
    with pytest.raises(InputError, match="too long"):
        read("\n".join(reversed(lines)))


def test_an_unset_name_in_braces_is_empty_and_is_named(read):
    said = []
    assert read("\nA=x${NO}y", say=said.append).values == {"A": "xy"}
    assert said[0].startswith("0.env:2: ${NO} is not set")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("A=pa$hunter", "single quotes"),
        ("A=${EMPTY:?ask ops}", "EMPTY is required, and has no value: ask ops"),
        ("A=hunter$B\nB=$A", "refers back"),
        ("A=hunter${", "expected ${NAME}"),
        ("A=${NO:-hunter", "not closed"),
        ("A='hunter'2", "expected NAME=VALUE"),
        ('A="hunter\\0000"', "NUL"),
        ("A=" + "${NO:-" * 60 + "}" * 60, "nested deeper"),
        ("A=" + "$LONG" * 200, "128 KiB"),
    ],
    ids=range(9),
)
def test_a_fault_is_located_and_shows_no_value(read, line, cause):
    with pytest.raises(InputError, match=r"^0.env:3: ") as refusal:
        read(f"LONG='{'x' * 1000}\n'\n{line}")
    assert cause in str(refusal.value)
    assert "hunter" not in str(refusal.value)


def test_which_names_are_secret():
    secret = "PGPASS PGPASSWORD MYSQL_PWD db.pass apiKey SECRET_KEY_BASE gh-token BASIC_AUTH"
    plain = "PWD KEYBOARD TOKENIZER AUTHOR AUTH_HOST BYPASS PASSWORD_FILE PATH MONKEY"
    assert [name for name in f"{secret} {plain}".split() if is_secret_name(name)] == secret.split()


def test_secrets_are_masked_wherever_they_came_from(read):
    env = read("DB_PASSWORD=correct-horse\nH=x-$API_TOKEN\nURL=pg://app:p%40ssword@db/x\nN=public")
    own = {"A": "pg://postgres:postgres@db", "B": "https://h/?user=public&token=in-a-query"}
    masker = masker_for(WorkerSpec(env=own).masking(env.secrets))
    hidden = b"correct-horse callers-token p%40ssword p@ssword postgres:postgres@ in-a-query"
    assert set(masker.mask(hidden)) == set(b"* ")
    assert masker.mask(b"public postgres app") == b"public postgres app"


@pytest.mark.parametrize(
    ("value", "masked"),
    [
        ("host=db password=hunter#2 user=public", "host=db password=******** user=public"),
        ("password = 'hunter two' user=public", "password = '**********' user=public"),
        ("AccountName=public;AccountKey=Zm9v+g==;", "AccountName=public;AccountKey=********;"),
        ("Uid=public;Pwd={hunter;2}", "Uid=public;Pwd={********}"),
        ("https://h/?token=hunter2&u=public", "https://h/?token=*******&u=public"),
        ("-Xmx1g -Ddb.password=hunter2", "-Xmx1g -Ddb.password=*******"),
        ("https://ghp_0123456789ab@host/a", "https://****************@host/a"),
        ("https://hunter2@host hunter2", "https://********host hunter2"),
        ("ssh://deployer@host/a@b https://host/a@b", "ssh://deployer@host/a@b https://host/a@b"),
    ],
)
def test_a_secret_within_a_value_is_masked(read, value, masked):
    env = read(f'A="{value}"\nTOKEN=another')
    assert masker_for(WorkerSpec().masking(env.secrets)).mask(value.encode()).decode() == masked


@pytest.mark.parametrize(
    "command",
    [
        (*DEFAULT_SHELL, "-c", 'env; echo "args $*"'),
        (*DEFAULT_SHELL, "-c", '#!/bin/sh -u\nenv; echo "args $*"'),
        ("bash", "-c", 'env; echo "args $*"'),
    ],
)
def test_names_that_a_shell_cannot_spell_reach_the_command(tmp_path, command):
    env = {"app.url": "a 'b' $c", "-my-flag": "on", "YURT_CODE_FILE": f"{tmp_path}/x.code"}
    job = Job(name="a", family="a", command=command, worker=WorkerSpec(), dir=".", args=("1",))
    given = under_plain_names(env) | {"PATH": os.defpath}
    lines = subprocess.check_output(job.argv(odd_names(env)), env=given, text=True).splitlines()
    assert {"app.url=a 'b' $c", "-my-flag=on", "args 1"} <= set(lines)
    assert not any(line.startswith("YURT_ENV") for line in lines)


def test_their_values_are_on_no_command_line(tmp_path):
    spy = f'#!/bin/sh\necho "$@" >>{tmp_path}/seen; exec /usr/bin/env "$@"\n'
    (tmp_path / "env").write_text(spy)
    (tmp_path / "env").chmod(0o755)
    env = {"db.password": "hunter2", "it's\\odd": "x"}
    job = Job(name="a", family="a", command=("printenv", *env), worker=WorkerSpec())
    given = under_plain_names(env) | {"PATH": f"{tmp_path}:{os.defpath}"}
    assert subprocess.check_output(job.argv(odd_names(env)), env=given) == b"hunter2\nx\n"
    assert "hunter2" not in (tmp_path / "seen").read_text()
    carried, prefix = through_a_shell(env)
    assert subprocess.check_output([*prefix, "printenv", *env], env=carried) == b"hunter2\nx\n"
    assert "hunter2" not in str(prefix)


@pytest.mark.skipif(not os.path.realpath("/bin/sh").endswith("dash"), reason="needs dash")
@pytest.mark.parametrize(("shell", "status"), [("/bin/sh", 125), ("sh", 0)])
def test_with_no_bash_a_script_runs_only_if_it_names_its_shell(tmp_path, shell, status):
    for program in ("env", "sh"):
        (tmp_path / program).symlink_to(shutil.which(program))
    job = Job(name="a", family="a", command=(shell, "-e", "-c", ":"), worker=WorkerSpec())
    done = subprocess.run(job.argv(["a.b"]), env={"PATH": str(tmp_path)}, capture_output=True)
    assert (done.returncode, b"such as a.b" in done.stdout) == (status, bool(status))
