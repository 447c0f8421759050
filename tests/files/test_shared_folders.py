"""A folder that many jobs share has the same baselines as if it were read for each of them."""

import random

import pytest

from yurt.files import inotify
from yurt.files.manifest import appearances, file_time
from yurt.files.undo import shared_folders
from yurt.files.undo.outputs import Baseline, Outputs
from yurt.files.undo.shared_folders import SharedFolders, complete

CHANGES = (
    "echo $RANDOM >{0}",
    "echo more >>{0}",
    "rm -rf {0}",
    "mkdir -p {0}; echo 1 >{0}/a",
    "mv -T {0} {1}",
    "ln -sfT nowhere {0}",
    "chmod 700 {0}",
    "rm -rf out; mkdir out",
    "mv out gone; mkdir out; echo 2 >gone/a; rm -r gone",
)
PATHS = ("out/a", "out/b", "out/a/a", "out/b/c", "out/tmp")


def contents(outputs, files, copies):
    return {path: b"".join(outputs.copies.read(copies[path], files[path].size)) for path in copies}


@pytest.mark.parametrize("has_watches", [True, False])
@pytest.mark.parametrize("seed", [1, 2])
def test_after_random_changes(work, monkeypatch, seed, has_watches):
    def refuse(*_):
        raise OSError("no watches are left")

    if not has_watches:
        monkeypatch.setattr(inotify.Watcher, "add", refuse)
    chance, excluded = random.Random(seed), ("out/tmp",)
    outputs, plain = (Outputs(work.path, work.root / name, work.state) for name in "12")
    folders = SharedFolders(outputs, work.root)
    folders.expect([("out", excluded)] * shared_folders.MANY_JOBS)
    (work / "out").mkdir()
    running = []
    for _ in range(40):
        running.append((folders.mark(["out"], excluded)["out"], plain.baseline(["out"], excluded)))
        changes = (chance.choice(CHANGES).format(*chance.sample(PATHS, 2)) for _ in "123")
        work.shell("; ".join(changes))
        if len(running) < 3:
            continue
        mark, expected = running.pop(chance.randrange(3))
        whole = Baseline(file_time(), {}, {}, {"out": mark.history})
        assert complete(whole, work.root)
        assert appearances(whole.files) == appearances(expected.files)
        before, copies, now = mark.end()
        assert contents(outputs, whole.files, whole.copies) == contents(plain, expected.files, expected.copies)  # fmt: skip
        found = outputs.changes(now, Baseline(expected.began, before, copies))
        assert found.keys() == plain.changes(plain.scan(["out"], excluded), expected).keys()
    folders.close()


def test_a_retry_in_a_shared_folder_starts_from_what_was_there(run, work):
    script = "mkdir -p out; echo $MATRIX_N >>out/all; [ $MATRIX_N$YURT_ATTEMPT != 221 ] || exit 75"
    job = {"matrix": {"n": list(range(25))}, "max_parallel": 1, "outputs": "out", "run": script}
    work.jobs(a=job | {"retry": [{"when": [75]}]})
    assert run().ok
    assert sorted(map(int, work.lines("out/all"))) == list(range(25))
    assert list(work.state.glob("runs/1/*.history"))
