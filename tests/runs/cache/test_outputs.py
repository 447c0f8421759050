"""What a hit restores is what a clean run makes."""

import os
import shutil

import pytest

from tests.rigs.cached import COPY, file, git, miss, tree
from tests.rigs.in_process import with_constant, yurt_in_process
from tests.rigs.needs import until
from yurt.files import inotify

pytestmark = pytest.mark.slow

RECORDING = """
mkdir -p out; touch record
for f in in/*; do grep -qxF "$(cksum "$f")" record || cp "$f" out/; done
cksum in/* >record
"""
BY_TIMES = 'mkdir -p out; for f in in/*; do [ "out/${f#in/}" -nt "$f" ] || cp "$f" out/; done'


def put(work, **files):
    """Write only what differs, as git does."""
    for name, text in files.items():
        if not (path := work / "in" / name).exists() or path.read_text() != text:
            path.write_text(text)


@pytest.mark.parametrize(
    "script",
    [
        "cat in/x >>out",
        "touch out; sort -u in/x out >new; mv new out",
        "touch out; mv out old; cat in/x old >out",
        'cp in/x "$(cat in/x)"; ar rD out "$(cat in/x)"',
    ],
)
def test_what_was_added_to_an_older_file_is_never_restored(run, work, script):
    run(file(a=COPY | {"run": script}))
    put(work, x="two")
    run()
    assert miss(run()) is None
    (work / "out").unlink()
    assert miss(run()) == "its output out differs, and the job had built on it"
    assert b"one" not in (work / "out").read_bytes()


@pytest.mark.parametrize(
    "script",
    ["cat in/x >out", "cp in/x new; mv new out", "rm -rf out; cp -r in out", "touch out", "ln -sf $(cat in/x) out"],
)  # fmt: skip
def test_what_replaced_an_older_file_is_restored(run, work, script):
    run(file(a=COPY | {"run": script}))
    put(work, x="two")
    run()
    made = tree(work.path)
    work.shell("rm -r out")
    assert (miss(run()), tree(work.path)) == (None, made)


def test_without_inotify_an_older_file_counts_as_built_on(run, work, monkeypatch):
    def refuse(**_):
        raise OSError("too many instances")

    monkeypatch.setattr(inotify, "INotify", refuse)
    run(file(a=COPY))
    put(work, x="two")
    assert [miss(run()) is None for _ in "12"] == [False, True]
    shutil.rmtree(work / "out")
    assert miss(run())


def test_nothing_comes_back_from_another_branch(run, work):
    run(file(a=COPY | {"run": "mkdir -p out; touch out/$(cat in/x)"}))
    for branch in ("two", "three"):
        put(work, x=branch)
        run()
    put(work, x="one")
    assert (miss(run()), os.listdir(work / "out")) == (None, ["one"])
    put(work, x="three")
    shutil.rmtree(work / "out")
    run()
    assert os.listdir(work / "out") == ["three"]


@pytest.mark.parametrize("tool", [RECORDING, BY_TIMES])
def test_a_restore_does_not_fool_a_tool_that_knows_what_it_built(run, work, tool):
    hits = []
    for x, y in ("a1", "b1", "a1", "b2", "a1", "a3"):
        put(work, x=x, y=y)
        hits.append(miss(run(file(a=COPY | {"run": tool}))) is None)
        assert tree(work / "out") == tree(work / "in")
    assert hits == [False, False, True, False, True, False]


def test_nor_a_tool_in_a_later_job(run, work):
    later = {"needs": "a", "run": "[ copy -nt out/x ] || cp out/x copy"}
    for x, y in ("a1", "b1", "a1", "b2"):
        put(work, x=x, y=y)
        run(file(a=COPY | {"run": RECORDING}, later=later))
        assert (work / "copy").read_text() == x


def test_a_formatter_with_no_inputs_never_undoes_an_edit(run, work):
    text = file(a={"outputs": "in", "cache": True, "run": "sed -i s/o/0/ in/x"})
    assert [miss(run(text)) is None for _ in "12"] == [False, True]
    put(work, x="two")
    run()
    assert (work / "in/x").read_text() == "tw0"


def test_what_is_left_out_of_the_outputs_is_neither_stored_nor_touched(run, work):
    job = {"outputs": ["out", "!out/tmp"], "run": "mkdir -p out/tmp; cp in/x out; cp in/x out/tmp"}
    run(file(a=COPY | job))
    work.shell("rm out/x; echo mine >out/tmp/x")
    assert (miss(run()), work.read("out/tmp/x")) == (None, "mine\n")
    shutil.rmtree(work / "out")
    assert (miss(run()), os.listdir(work / "out")) == (None, ["x"])


def test_what_was_made_of_other_outputs_is_left_for_the_job_to_remove(run, work):
    use = {"needs": "a", "run": "[ -e out/compiled ] || cp out/x out/compiled"}
    for word in ("one", "two"):
        put(work, x=word)
        run(file(a=COPY, use=use))
    assert miss(run()) is None
    put(work, x="one")
    assert miss(run()).endswith("add '!out/compiled' to 'outputs'")
    assert (work / "out/compiled").read_text() == "one"


def test_a_hit_never_removes_a_file_that_was_saved_while_a_later_job_ran(run, work):
    a = COPY | {"run": "mkdir -p out; cp in/x out"}
    run(file(a=a, later={"needs": "a", "run": "echo mine >out/notes"}), "a")
    put(work, x="two")
    run()
    put(work, x="one")
    run(None, "a")
    assert ((work / "out/x").read_text(), work.read("out/notes")) == ("one", "mine\n")


@pytest.mark.parametrize("is_tracked_at_the_hit", [True, False])
def test_old_content_is_never_put_into_a_tracked_file(run, work, is_tracked_at_the_hit):
    text = file(a=COPY | {"run": "grep -qv bad in/x; cp in/x out"})
    for word in ("one", "two", "one"):
        put(work, x=word)
        result = run(text)
        if is_tracked_at_the_hit:
            git(work, "git add -A")
    assert result.job("a").cached != is_tracked_at_the_hit
    git(work, "git add -A")
    put(work, x="bad")
    assert (run().job("a").status, (work / "out").read_text()) == ("failed", "one")


def test_a_matrix_that_shares_an_output_is_not_cached_unless_one_job_is_chosen(run):
    text = file(a=COPY | {"matrix": {"n": [1, 2]}, "max_parallel": 1})
    assert "have the output out too" in run(text).jobs[0].cache_miss
    assert [run(text, "a[n=1]").jobs[0].cached for _ in "12"] == [False, True]


def test_a_restore_that_is_killed_leaves_nothing(run, work):
    run(file(a=COPY | {"outputs": ["out", "top"], "run": "cp -r in out; cp in/x top"}))
    made = tree(work.path)
    (work / "top").unlink()
    work.prefix = with_constant("yurt.store.cache.folder", "hash_of", None)
    work.prefix[-1] = work.prefix[-1].replace("None", "lambda _: __import__('time').sleep(60)")
    restoring = work.start("run")
    until(lambda: list(work.path.glob(".yurt-*")), "a draft")
    restoring.kill(), restoring.wait()
    assert (miss(run()), tree(work.path)) == (None, made)


@pytest.mark.parametrize("output", ["auto", "stream", "grouped"])
def test_a_hit_shows_the_log_that_it_stored(run, work, output):
    run(file(a=COPY | {"outputs": [], "run": "echo warning-$((40 + 2))"}))
    hit = work.run(f"--output={output}")
    assert (hit.ran, "warning-42\n" in hit.stderr) == (set(), True)
    assert yurt_in_process(work, "logs", "a").stdout == "warning-42\n"
