"""Putting outputs back as they were before an attempt."""

import os
import stat
import subprocess

import pytest

from tests.rigs.needs import until
from yurt.files.globs import Patterns
from yurt.files.manifest import file_time
from yurt.files.undo import copies
from yurt.files.undo.outputs import Outputs
from yurt.files.undo.undo import Writer, plan_undo, undo, writer_of

SETUP = """
mkdir -p dist/sub elsewhere; echo secret >elsewhere/old; echo source >source
echo old >dist/old; echo deep >dist/sub/deep; echo '#!' >dist/tool; chmod 751 dist/tool
ln -s old dist/link; mkfifo dist/pipe; ln dist/old hard
"""


class Folder:
    def __init__(self, root):
        self.path, self.saved = root / "work", root / "saved"
        self.path.mkdir()
        self.outputs = Outputs(self.path, root / "copies", root / "state")
        self.shell(SETUP)

    def shell(self, script):
        """Whatever follows gets a later time from the file system."""
        subprocess.run(["sh", "-ec", script], cwd=self.path, check=True)
        now = file_time()
        while file_time() == now:
            pass

    def contents(self):
        found = {}
        for path in self.path.rglob("*"):
            facts = path.lstat()
            is_file = stat.S_ISREG(facts.st_mode)
            content = (path.read_bytes(), facts.st_mtime_ns) if is_file else None
            found[path] = facts.st_mode, content, path.is_symlink() and os.readlink(path)
        return found

    def attempt(self, script, patterns=("dist",), others=(), edit=":", *, killed=False):
        baseline = self.outputs.baseline(patterns)
        self.shell(script)
        died = file_time() - 1 if killed else None
        if killed:
            self.shell(edit)
        changes = self.outputs.changes(self.outputs.scan(patterns), baseline, died)
        if not killed:
            self.shell(edit)
        return plan_undo(
            self.outputs, changes, baseline.began, Patterns(patterns), Patterns(others)
        )

    def undo(self, plan):
        assert not plan.obstacles
        undo(self.outputs, plan.steps, self.saved)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.mark.parametrize(
    "script",
    [
        "echo row >>dist/old; sed -i s/e/a/ dist/sub/deep; chmod 600 dist/tool; chmod 500 dist/sub",
        "cp -p dist/sub/deep t; echo DEEP >dist/sub/deep; touch -r t dist/sub/deep; rm t",
        "rm -r dist",
        "rm -r dist; ln -s elsewhere dist",
        "rm -r dist/sub dist/tool; touch dist/sub; mkdir dist/tool; touch dist/tool/x",
        "mv dist/sub dist/moved; cp -p source dist/copy; ln source dist/hard; ln -sf x dist/link",
        r"""mkdir -p dist/a/b; mkfifo dist/a/b/c; touch "$(printf 'dist/\377\nx')"; chmod 500 dist/a""",
    ],
    ids=["changed", "same size and time", "deleted", "linked away", "kinds", "moved", "new"],
)
def test_outputs_are_put_back(folder, script):
    before = folder.contents()
    folder.undo(folder.attempt(script))
    assert folder.contents() == before


def test_a_file_is_put_back_through_an_output_that_is_a_link(folder):
    folder.shell("ln -s elsewhere/old table")
    patterns = ["table", *folder.outputs.linked_files(["table"])]
    folder.undo(folder.attempt("echo row >>table", patterns))
    assert (folder.path / "elsewhere/old").read_text() == "secret\n"


def test_what_is_replaced_or_removed_is_saved(folder):
    folder.undo(folder.attempt("echo row >>dist/old; echo new >dist/new"))
    saved = [(folder.saved / "dist" / name).read_text() for name in ("old", "new")]
    assert saved == ["old\nrow\n", "new\n"]


def test_a_file_that_was_moved_in_cannot_be_put_back(folder):
    assert "moved it there" in folder.attempt("mv source dist").obstacles["dist/source"]


def test_a_file_beyond_the_bound_matters_only_if_it_is_changed(folder, monkeypatch):
    monkeypatch.setattr(copies, "COPIED_BYTES", 100)
    monkeypatch.setattr(copies.Copies, "_reflink", lambda *_: None)
    folder.shell("seq 100 >dist/large")
    folder.undo(folder.attempt("echo row >>dist/old"))
    assert list(folder.attempt("echo row | tee -a dist/old dist/large").obstacles) == ["dist/large"]
    assert max(file.stat().st_size for file in folder.outputs.copies.folder.iterdir()) <= 100


def test_jobs_share_copies_and_unused_ones_are_bounded(folder, monkeypatch):
    def copy():
        return folder.outputs.baseline(["source"]).copies["source"]

    store = folder.outputs.copies
    held = until(lambda: (first := copy()) == copy() and first, "a shared copy")
    monkeypatch.setattr(copies, "COPIED_BYTES", 10)
    names = []
    for number in range(3):
        folder.shell(f"echo value{number} >source")
        store.release([taken := copy()])
        names.append(taken.file)
    present = [(store.folder / name).exists() for name in (held.file, *names)]
    assert present == [True, False, False, True]


@pytest.mark.parametrize("killed", [False, True])
def test_a_later_edit_stays(folder, killed):
    script = "echo row | tee -a dist/old dist/tool dist/new; mkdir dist/made"
    edit = "echo mine >>dist/old; echo mine >dist/made/notes"
    folder.undo(plan := folder.attempt(script, edit=edit, killed=killed))
    texts = [(folder.path / "dist" / name).read_text() for name in ("old", "tool", "made/notes")]
    assert texts == ["old\nrow\nmine\n", "#!\n", "mine\n"]
    assert not (folder.path / "dist/new").exists()
    ends = folder.outputs.ends_of(plan.leftovers)
    assert folder.outputs.extended(ends) == []
    folder.shell("echo row >>dist/old")
    assert folder.outputs.extended(ends) == ["dist/old"]


def test_an_edit_that_drops_what_the_attempt_wrote_is_a_fresh_start(folder):
    plan = folder.attempt("echo row >>dist/old", edit="echo mended >dist/old")
    assert (plan.steps, folder.outputs.ends_of(plan.leftovers)) == ({}, {})


def test_a_shared_folder_is_left_alone(folder):
    script = "echo a | tee dist/own dist/theirs dist/unknown dist/both"
    own, others = ["dist", "dist/own", "dist/both"], ["dist", "dist/theirs", "dist/both"]
    plan = folder.attempt(script, own, others)
    assert (list(plan.steps), list(plan.obstacles)) == (["dist/own"], ["dist/both"])
    assert plan.leftovers.keys() == {"dist/unknown", "dist/both"}


@pytest.mark.parametrize(
    ("own", "others", "writer"),
    [
        ("out", "*.log", Writer.THIS_JOB),
        ("out/*.log", "out/*.txt", Writer.THIS_JOB),
        ("out", "**/*.log", Writer.UNKNOWN),
        ("out/*", "out", Writer.UNKNOWN),
        ("out", "out/{a,b}.log", Writer.OTHER_JOB),
    ],
)
def test_whose_a_path_is(own, others, writer):
    assert writer_of("out/a.log", Patterns([own]), Patterns([others])) is writer
