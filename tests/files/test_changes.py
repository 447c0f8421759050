"""What a command does to a copy of the workspace is done here, but nothing here is lost to it."""

import os
import subprocess
import time

import pytest

from yurt.files.manifest import walk
from yurt.files.sending import named_folders
from yurt.files.transfer.changes import LIST, Incoming, Merge

START = "mkdir -p a/b c; echo 1 >a/b/f; echo 2 >c/f; echo 3 >f; echo 4 >g; ln -s f link"
DESCRIBE = "find . -printf '%p %y %m %n %l\n' | sort; find . -type f | sort | xargs -r cat"


def sh(folder, script, *arguments, **options):
    command = ["sh", "-ec", script, "sh", *arguments]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture
def here(tmp_path):
    (folder := tmp_path / "here").mkdir()
    sh(folder, START)
    return folder


def run_elsewhere(here, script, *, unsent=":", meanwhile=":"):
    root, incoming = here.parent, Incoming(here.parent / "changes")
    incoming.begin(walk(here, os.listdir(here)))
    sh(root, "cp -a here there")
    sh(here, unsent)
    began = time.time_ns()
    while (root / "tick").touch() or (root / "tick").stat().st_ctime_ns < began:
        pass  # The clock of files is coarse.
    incoming.before.write_bytes(sh(root / "there", LIST, root / "now"))
    sh(root / "there", script)
    sh(here, meanwhile)
    incoming.after.write_bytes(sh(root / "there", LIST, root / "now"))
    wanted = incoming.wanted()
    incoming.archive.write_bytes(sh(root / "there", 'tar -cf - -T /dev/null "$@"', *wanted))
    incoming.finish(wanted)
    (merge := Merge(here, root / "changes", began)).apply()
    return merge


@pytest.mark.parametrize(
    "script",
    [
        "echo more >>f; rm g; rm -r a; mkdir -p new/empty; echo x >new/x; chmod 500 new",
        "chmod +x f; chmod 700 c; ln -sfn g link; ln g hard; ln -s /nowhere dangling",
        "mv a/b x; mv c a/b; mv x c; mv f h; mv g f",
        "rm -r a f link; echo file >a; mkdir f link; echo in >f/in; echo in >link/in",
        "cp -p f old; echo 9 >f; touch -r old f",
    ],
    ids=["files", "modes and links", "renames", "kinds", "same size and time"],
)
def test_the_workspace_ends_as_the_copy_did(here, script):
    merge = run_elsewhere(here, script)
    assert sh(here, DESCRIBE) == sh(here.parent / "there", DESCRIBE)
    assert (merge.unapplied, merge.replaced) == ({}, [])


def test_times_and_absolute_links_are_this_machines(here):
    kept = (here / "g").stat().st_mtime_ns
    run_elsewhere(here, 'chmod +x g; touch -d @5 old; ln -s "$PWD/f" to; : >new', meanwhile=": >in")
    assert (here / "to").readlink() == here / "f"
    assert ((here / "g").stat().st_mtime_ns, (here / "old").stat().st_mtime) == (kept, 5)
    assert kept < (here / "new").stat().st_mtime_ns <= time.time_ns()


def test_what_changed_here_meanwhile_stays(here):
    both = "echo same >alike; mkdir -p d/__pycache__; echo $$ >d/__pycache__/m.pyc"
    merge = run_elsewhere(
        here,
        f"echo theirs | tee f new free; rm -r g c; {both}",
        meanwhile=f"echo ours | tee f new g a/b/f c/extra; {both}",
    )
    assert sorted(merge.unapplied) == ["f", "g", "new"]
    assert sh(here, "cat f new g a/b/f c/extra free").split() == [b"ours"] * 5 + [b"theirs"]
    assert sh(merge.unapplied_folder, "cat f new").split() == [b"theirs"] * 2


def test_a_file_that_was_not_sent_is_kept_when_it_is_replaced(here):
    merge = run_elsewhere(here, "echo new >>data.db", unsent="echo precious >data.db")
    assert (merge.replaced, (here / "data.db").read_text()) == (["data.db"], "new\n")
    assert (merge.replaced_folder / "data.db").read_text() == "precious\n"


def test_nothing_is_written_outside_the_workspace_or_into_its_repository(here):
    merge = run_elsewhere(
        here,
        "mkdir -p out .git sub/.git; touch out/x .git/config .git/HEAD sub/.git/HEAD",
        unsent="mkdir .git ../outside; ln -s ../outside out",
    )
    assert sorted(merge.unapplied) == [".git/HEAD", "out/x"]
    assert sh(here, "find .git ../outside sub -type f") == b"sub/.git/HEAD\n"


def test_the_folders_that_a_command_line_names(here):
    command = ["sh", "-c", "tool --out=a/b/new >../here/c/x", "/usr/bin", "link", "absent/x"]
    assert named_folders(here, command) == {"a", "a/b"}
