"""A job is skipped only if running it would have made the same."""

import os
import shutil

import pytest

from tests.rigs.cached import COPY, file, miss, tree
from tests.rigs.in_process import yurt_in_process
from tests.rigs.results import ran, tries
from tests.rigs.workspace import await_file
from yurt.files import scanner

pytestmark = pytest.mark.slow


def test_outputs_come_back_with_modes_and_links(run, work):
    (work / "in/empty").mkdir(0o750)
    (work / "in/link").symlink_to("nowhere")
    (work / "in/loop").symlink_to(".")
    (work / os.fsdecode(b"in/\xff")).touch(0o751)
    assert miss(run(file(a=COPY))) == "nothing is stored for it"
    for damage in (lambda: None, lambda: shutil.rmtree(work / "out"), lambda: (work / "out/x").write_text("own"), lambda: (work / "out/x").chmod(0o700)):  # fmt: skip
        damage()
        assert (miss(run()), tree(work / "out")) == (None, tree(work / "in"))
    assert miss(run(cache=False)) == "--no-cache was given"


def test_an_edit_that_keeps_size_and_time_is_noticed_and_going_back_hits(run, work):
    run(file(a=COPY))
    run()
    before = (work / "in/x").stat()
    (work / "in/x").write_text("two")
    os.utime(work / "in/x", ns=(before.st_atime_ns, before.st_mtime_ns))
    (work / "in/y").touch()
    assert miss(run()) == "its input in/x changed (and 1 more)"
    (work / "in/x").write_text("one")
    (work / "in/y").unlink()
    assert (miss(run()), tree(work / "out")) == (None, tree(work / "in"))


def test_a_miss_hashes_a_settled_input_once(run, work, monkeypatch):
    reads, hash_of = [], scanner.hash_of
    monkeypatch.setattr(scanner, "has_settled", lambda *_: True)
    monkeypatch.setattr(scanner, "hash_of", lambda file: reads.append(file) or hash_of(file))
    assert miss(run(file(a=COPY))) == "nothing is stored for it"
    assert reads.count(str(work / "in/x")) == 1


def test_what_lies_behind_a_link_is_an_input(run, work):
    (work.root / "elsewhere").mkdir()
    (work / "in/link").symlink_to(work.root / "elsewhere")
    run(file(a=COPY))
    (work.root / "elsewhere/new").touch()
    assert miss(run()) == "its input in/link/new is new"


def test_each_part_of_the_key_is_named_and_the_size_is_none(run, work, monkeypatch):
    job, top = COPY | {"args": [], "pass_env": "TOKEN", "env_file": ".env"}, {"vars": {"v": "1"}}
    job["run"] += '; : "$@"'
    (work / ".env").write_text("A=1")
    run(file(top, a=job))
    assert miss(run(file(top, a=job | {"memory": "90MB", "cpu": 2, "timeout": "1h"}))) is None
    assert miss(run(vars={"v": "2"})) == "$VAR_V changed"
    assert miss(run(None, "a", vars={"v": "2"}, args=["x"])) == "its arguments changed"
    assert miss(run()) is None
    monkeypatch.setenv("TOKEN", "hunter2")
    assert miss(run()) == "pass_env TOKEN changed"
    (work / ".env").write_text("A=2")
    assert miss(run()) == "env A changed"
    assert miss(run(file(top, a=job | {"run": job["run"] + ";"}))) == "its command changed"
    stored = (path.read_bytes() for path in work.state.rglob("*") if path.is_file())
    assert not any(b"hunter2" in content for content in stored)


def test_a_needs_outputs_count_by_content(run, work):
    text = file(b={"outputs": "made", "run": "cp source made"}, all={"needs": "b"}, a=COPY | {"needs": "all"})  # fmt: skip
    (work / "source").write_text("1")
    run(text)
    assert ran(run()) == {"b"}
    (work / "source").write_text("2")
    assert miss(run()) == "the needed output made changed"


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo two >in/x; cp -a in out; printf one >in/x", "in/x changed while it ran"),
        ("rm -f out; mkfifo out", "its output out is not a file"),
    ],
)
def test_in_doubt_nothing_is_stored(run, script, reason):
    for _ in range(2):
        assert f"not stored: {reason}" in miss(run(file(a=COPY | {"run": script})))


def test_a_job_that_edits_its_input_never_undoes_a_users_edit(run, work):
    text = file(a={"inputs": "in", "outputs": "in", "cache": True, "run": "sed -i s/o/0/ in/x"})
    assert [miss(run(text)) is None for _ in range(3)] == [False, False, True]
    (work / "in/x").write_text("two")
    run()
    assert (work / "in/x").read_text() == "tw0"


def test_a_file_that_the_job_did_not_make_is_neither_removed_nor_restored(run, work):
    run(file(a=COPY | {"run": "mkdir -p out; cp in/x out"}))
    (work / "out/notes").write_text("mine")
    assert "out/notes is among its outputs" in miss(run())
    assert miss(run()) is None
    (work / "out/notes").unlink()
    run()
    assert os.listdir(work / "out") == ["x"]


def test_jobs_that_share_a_folder(run, work):
    sign = COPY | {"needs": "a", "outputs": "out/sum", "run": "cksum out/x >out/sum"}
    run(file(a=COPY, sign=sign))
    assert "a" not in ran(run())
    meet = f"mkdir -p both; touch both/$YURT_JOB; {await_file('both/a')}; {await_file('both/b')}"
    shared = COPY | {"outputs": "both", "run": meet}
    assert "another job may have made both/" in miss(run(file(a=shared, b=shared)))


@pytest.mark.parametrize("folder", ["blobs", "entries", "workspaces"])
def test_damage_is_a_miss(run, work, folder):
    run(file(a=COPY))
    for path in (work.state / "cache" / folder).iterdir():
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    shutil.rmtree(work / "out")
    assert miss(run()) == (None if folder == "workspaces" else "its entry is damaged")
    shutil.rmtree(work / "out")
    assert (miss(run()), tree(work / "out")) == (None, tree(work / "in"))


def test_a_hit_stands_when_resuming_until_its_input_changes(run, work):
    text = file(a=COPY, b={"needs": "a", "run": "true"}, c={"run": "false"})
    run(text), run()
    assert tries(run(resume=True)) == {"a": 0, "b": 1, "c": 2}
    (work / "in/x").write_text("two")
    assert tries(run(resume=True)) == {"a": 1, "b": 2, "c": 3}


def test_gc_keeps_what_was_used_last_and_show_says_why_it_ran(run, work):
    def build(letter):
        (work / "in/x").write_text(letter * 3 * 2**20)
        return miss(run(file(a=COPY)))

    assert [bool(build(letter)) for letter in "abca"] == [True, True, True, False]
    assert "removed 3 MiB from the cache" in yurt_in_process(work, "gc", "--cache-size=7MB").stdout
    assert [bool(build(letter)) for letter in "cab"] == [False, False, True]
    assert "cache miss: its input in/x changed" in yurt_in_process(work, "show").stdout


def test_two_runs_do_not_write_one_output_at_once(work):
    script = f"echo $1 >out; echo >began-$1; {await_file('go')}"
    work.jobs(a={"inputs": "in", "outputs": "out", "cache": True, "args": [], "run": script})
    first = work.start("run", "a", "--", "1")
    work.read("began-1")
    second = work.start("run", "a", "--", "2")
    while "waits for a" not in second.stderr.readline():
        pass
    (work / "go").touch()
    work.finish(first), work.finish(second)
    assert (work.run("a", "--", "1").ran, work.read("out")) == (set(), "1\n")


def test_a_merge_that_read_the_result_of_a_part_that_has_gone_runs_again_after_a_clean(run, work):
    each = {"matrix": {"p": {"glob": "in/*"}}, "outputs": ["o/${{ matrix.p }}"]}
    merge = {"needs": "each", "inputs": [], "outputs": ["all"], "cache": True}
    text = file(
        each=each | {"run": "mkdir -p o/in; cp $MATRIX_P o/in"},
        a=merge | {"run": "cat o/in/* >all"},
    )
    (work / "in/y").write_text("two")
    run(text)
    (work / "in/y").unlink()
    assert (miss(run(text)) is None, (work / "all").read_text()) == (False, "onetwo")
    shutil.rmtree(work / "o")
    assert (miss(run(text)) is None, (work / "all").read_text()) == (False, "one")
    assert miss(run(text)) is None


def test_a_job_whose_inputs_all_match_nothing_is_never_a_hit(run, work):
    text = file(a={"dir": "in", "inputs": ["x"], "cache": True, "run": "true"})
    assert [miss(run(text)) for _ in "12"] == ["no file matches its inputs"] * 2
    assert "so write in/x" in yurt_in_process(work, "check").stderr


@pytest.mark.parametrize("outputs", [["out"], []])
def test_a_run_that_waited_for_another_uses_its_entry(work, outputs):
    script = f"echo ran >>count; {await_file('go')}; touch out"
    work.jobs(
        a={"inputs": "in", "outputs": outputs, "cache": True, "run": script},
        beside={"inputs": "in", "run": "echo >looked"},
    )
    first = work.start("run", "a")
    work.read("count")
    second = work.start("run", "--capacity-cpu=4")
    work.read("looked")
    (work / "go").touch()
    work.finish(first), work.finish(second)
    assert work.read("count") == "ran\n"


@pytest.mark.parametrize("was_hit", [False, True])
@pytest.mark.parametrize("is_edited", [False, True])
def test_resume_notices_an_edit_whether_or_not_it_was_a_hit(run, work, was_hit, is_edited):
    text = file(a={"cache": True, "run": "true"}, b={"needs": "a", "run": "test -e ../ok"})
    for _ in range(1 + was_hit):
        run(text)
    if is_edited:
        (work / "in/x").write_text("two")
    told = yurt_in_process(work, "run", "--resume").stderr
    assert ("a runs again, with the jobs that need it: its input in/x" in told) == is_edited
    assert ("runs again" in told) == is_edited
