"""Checkouts and machines share one cache, which keeps to a size."""

import os
import shutil
import stat

import pytest
from msgspec.structs import replace

import yurt
from tests.rigs.cached import COPY, file, git, miss, tree
from tests.rigs.in_process import yurt_in_process
from tests.rigs.workspace import MIB, Workspace
from yurt.files.manifest import FileState
from yurt.store.cache.folder import CacheFolder


@pytest.fixture
def shared(run, work, monkeypatch):
    (work.root / "shared").mkdir()
    monkeypatch.setenv("YURT_CACHE_DIR", str(work.root / "shared"))
    return CacheFolder(work.root / "shared/yurt-cache")


def elsewhere(work, name="other"):
    """Run in a fresh copy of the sources, as on another machine."""
    shutil.copytree(work.path, work.root / name, ignore=shutil.ignore_patterns("out"))
    return yurt.run(
        yurt.load(work.root / name / "yurt.yaml"), state_dir=work.root / f"{name}.state"
    )


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_second_worktree_has_hits_and_its_own_paths_in_the_log(run, work):
    run(file(a={"cache": True, "outputs": "out", "run": 'cp -r in out; echo "$PWD/in"'}))
    git(work, "git add in yurt.yaml; git commit -qm one; git worktree add -q ../second")
    second = work.root / "second"
    result = yurt.run(yurt.load(second / "yurt.yaml"), state_dir=work.state)
    assert (miss(result), tree(second / "out")) == (None, tree(work / "out"))
    with open(result.job("a").cached_log) as log:
        assert log.read() == f"{second}/in\n"


@pytest.mark.parametrize("script", ["pwd >out", "ln -sf $PWD/in out"])
def test_an_output_that_holds_the_checkouts_path_is_not_shared(run, work, shared, script):
    run(file(a=COPY | {"run": script}, b={"needs": "a", "cache": True, "run": "true"}))
    assert miss(other := elsewhere(work)).startswith("its output out holds the path of")
    assert other.job("b").cache_miss == "it needs a, whose outputs hold the checkout's path"
    (work / "out").unlink()
    assert miss(run()) is None


def test_users_with_other_umasks_share_and_each_gets_their_own_modes(run, work, shared):
    (work.root / "shared").chmod(0o770)
    usual = os.umask(0o077)
    try:
        (work / "in/x").chmod(0o600)
        run(file(a=COPY | {"run": "cat in/x >out"}))
        os.umask(0o002)
        (work / "in/x").chmod(0o664)
        assert miss(elsewhere(work)) is None
    finally:
        os.umask(usual)
    assert stat.S_IMODE((work.root / "other/out").stat().st_mode) == 0o664
    assert {stat.S_IMODE(path.stat().st_mode) for path in shared.path.rglob("*")} == {0o660, 0o770}


def test_a_read_only_cache_is_read_and_never_written(run, work, shared, monkeypatch):
    run(file(a=COPY | {"run": 'cp in/x out; test -z "$(find . -name fail)"'}))
    before = {path: path.stat().st_mtime_ns for path in shared.path.rglob("*")}
    monkeypatch.setenv("YURT_CACHE_READ_ONLY", "1")
    monkeypatch.setenv("YURT_CACHE_SIZE", "0")
    assert miss(elsewhere(work)) is None
    (work / "fail").touch()
    assert not run(cache=False).ok
    work.shell("rm fail; echo two >in/x")
    assert [miss(run()) is None for _ in "12"] == [False, False]
    work.env = dict(os.environ, YURT_STATE_DIR=str(work.state))
    assert yurt_in_process(work, "gc").returncode == 0
    assert {path: path.stat().st_mtime_ns for path in shared.path.rglob("*")} == before


def test_gc_says_that_it_leaves_a_read_only_cache_alone(run, work):
    run(file(a=COPY))
    work.env["YURT_CACHE_READ_ONLY"] = "1"
    told = work.yurt("gc", "--cache-size=0").stdout
    assert ("the cache stays as it is" in told, "from the cache" in told) == (True, False)
    assert miss(run()) is None


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("YURT_CACHE_READ_ONLY", "ture", "'ture' is neither true nor false"),
        ("YURT_CACHE_SIZE", "5", "has no unit"),
        ("YURT_LOGS_SIZE", "much", "is not a size"),
        ("YURT_CACHE_DIR", "yurt.yaml", "is a file"),
    ],
)
def test_a_faulty_variable_is_refused(work, name, value, problem):
    work.jobs(a=COPY)
    work.env[name] = value
    refusal = yurt_in_process(work, "run")
    assert (refusal.returncode, name in refusal.stderr, problem in refusal.stderr) == (
        2,
        True,
        True,
    )


def test_a_cache_in_the_workspace_is_no_input(run, work, monkeypatch):
    monkeypatch.setenv("YURT_CACHE_DIR", str(work / "cache"))
    run(file(a={"cache": True, "run": "echo hello"}))
    assert miss(run()) is None


@pytest.mark.parametrize("path", ["../escaped", "elsewhere", "out/link/x", "out/../elsewhere"])
def test_an_entry_cannot_write_outside_the_jobs_outputs(run, work, shared, path):
    (work / "in/link").symlink_to("..")
    run(file(a=COPY | {"inputs": "in/x"}))
    entry = shared.entry(*os.listdir(shared.path / "entries"))
    planted = FileState(stat.S_IFREG | 0o644, digest=entry.made["out/x"].digest)
    shared.put_entry(replace(entry, made=entry.made | {path: planted}))
    shutil.rmtree(work / "out")
    assert miss(run()) == "its entry is damaged"
    assert not os.path.lexists(work / path)


def test_an_entry_under_another_name_is_damaged(run, work, shared):
    run(file(a=COPY))
    (first,) = (shared.path / "entries").iterdir()
    (work / "in/x").write_text("two")
    run()
    for path in set((shared.path / "entries").iterdir()) - {first}:
        shutil.copy(first, path)
    assert (miss(run()), (work / "out/x").read_text()) == ("its entry is damaged", "two")


def test_it_keeps_to_its_size_and_to_what_was_used_last(run, work, shared, monkeypatch):
    monkeypatch.setenv("YURT_CACHE_SIZE", "4MB")
    (work.root / "shared/theirs").write_text("kept")
    hits = []
    for letter in "abcadeaf":
        (work / "in/x").write_text(letter * MIB)
        hits.append(miss(run(file(a=COPY))) is None)
        assert max(size_of(shared.path), size_of(work.state / "cache")) <= 4 * MIB
    assert ([n for n, hit in enumerate(hits) if hit], (work.root / "shared/theirs").exists()) == ([3, 6], True)  # fmt: skip
    (work / "in/x").write_text("g" * 5 * MIB)
    assert "not stored: its outputs exceed YURT_CACHE_SIZE" in miss(run())


def test_the_entries_of_an_earlier_release_are_dropped(run, work):
    for name in ("entries", "blobs"):
        (work.state / "cache" / name).mkdir(parents=True)
        (work.state / "cache" / name / ("0" * 64)).write_bytes(b"of another format")
    assert run(file(a=COPY)).ok
    assert list(work.state.rglob("0" * 64)) == []


@pytest.mark.slow
def test_many_writers_at_once_that_also_trim(work):
    env = {"YURT_CACHE_DIR": str(work.root / "shared"), "YURT_CACHE_SIZE": "1MB"}
    machines = [Workspace(work.root / str(number), env=env) for number in range(4)]
    job = {"matrix": {"n": list(range(12))}, "inputs": [], "outputs": "out${{ matrix.n }}"}
    for _ in range(3):
        for machine in machines:
            machine.shell("rm -f out*")
            machine.jobs(
                a=job | {"cache": True, "run": "yes $MATRIX_N | head -n 50000 >out$MATRIX_N"}
            )
        for machine, running in [(each, each.start("run")) for each in machines]:
            assert machine.finish(running).returncode == 0
            assert all(machine.read(f"out{n}") == f"{n}\n" * 50000 for n in range(12))
