"""Git answers alike here, and where the workspace and its metadata have been unpacked."""

import os
import subprocess

import pytest

from tests.rigs.needs import need_programs
from yurt.files.git.metadata import gather
from yurt.files.globs import Globber
from yurt.files.sending import Input, files_for
from yurt.files.transfer.pack import Pack
from yurt.files.transfer.pieces import PackFile

pytestmark = pytest.mark.slow

QUESTIONS = """
git describe --tags --dirty --always; git status; git status --porcelain=v2 --branch
git log --all --decorate --stat; git stash list; git submodule status --recursive
git fsck --connectivity-only --no-dangling
"""
ORIGIN = """
new() { git init -qb main $1; echo $1 >$1/$1.txt; git -C $1 add .; git -C $1 commit -qm $1; }
new origin; cd origin
mkdir -p apps/web; echo 1 >apps/web/page; echo '*.o' >.gitignore
git add .; git commit -qm web; git tag -am v1 v1; git gc -q
echo 2 >apps/web/page; git commit -qam more; cd ..
"""
SUBMODULES = """
new deep; new lib
git -C lib submodule -q add ../deep; git -C lib commit -qm deep
git -C origin submodule -q add ../lib apps/web/lib; git -C origin submodule -q add ../deep unused
git -C origin commit -qm lib
"""
CLONE = "git clone -q origin work"
UPDATE = "git -C work submodule -q update --init --recursive apps/web/lib"


@pytest.fixture
def here(tmp_path, monkeypatch):
    need_programs("git")
    (config := tmp_path / "gitconfig").write_text(
        '[user]\nname = a\nemail = a@b\n[protocol "file"]\nallow = always\n'
    )
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    (folder := tmp_path / "hère now").mkdir()
    return folder


def sh(folder, script):
    done = subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def stamps(folder):
    """Git touches the objects of a sparse index whenever it reads one, so those go by size."""
    facts = {path: path.lstat() for path in folder.rglob("*")}
    return {
        path: each.st_size if path.parents[1].name == "objects" else each.st_ctime_ns
        for path, each in facts.items()
    }


def send(here, workspace):
    """Gives the workspace over there, from where nothing here can be reached."""
    there, before = here.parent / "there", stamps(here)
    metadata = gather(workspace, here.parent / "scratch")
    assert stamps(here) == before
    assert all(os.path.dirname(name) in ("", *metadata.files) for name in metadata.files)
    own = Pack(file := PackFile(here.parent), workspace, {})
    own.sources = metadata.files
    files = Pack(file, workspace, files_for(workspace, Input(None), Globber(workspace)))
    for pack, folder in ((own, there), (files, there / metadata.prefix)):
        folder.mkdir(exist_ok=True)
        archive = b"".join(data for it in pack.write() for data in it.read(4096, compressed=True))
        subprocess.run(["tar", "-xz"], cwd=folder, input=archive, check=True)
    here.rename(here.parent / "gone")
    (here.parent / "scratch").rename(here.parent / "gone" / "scratch")
    return there / metadata.prefix


LAYOUTS = {
    "plain": CLONE,
    "edited": f"{CLONE}; cd work/apps/web; echo 3 >page; git stash -q; touch new staged; git add staged; echo 4 >page",
    "detached": f"{CLONE}; git -C work checkout -q v1",
    "shallow": 'git clone -q --depth 1 "file://$PWD/origin" work',
    "worktree": "git -C origin worktree add -qb side ../work v1",
    "worktree of a bare repository": "git clone -q --bare origin bare; git -C bare worktree add -q ../work main",
    "alternates": "git clone -qs origin first; git -C first commit -q --allow-empty -m x; git clone -qs first work",
    "split index": f"{CLONE}; git -C work config core.splitIndex true; git -C work update-index --split-index",
    "conflict": f"{CLONE}; cd work; git checkout -qb side v1; echo 5 >apps/web/page; git commit -qam side; ! git merge main",
    "submodules": f"{SUBMODULES}{CLONE}; {UPDATE}; echo x >work/apps/web/lib/deep/deep.txt",
    "submodules in a worktree": f"{SUBMODULES}git -C origin worktree add -q ../work; {UPDATE}",
}


@pytest.mark.parametrize("prefix", ["", "apps/web"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_git_answers_alike(here, layout, prefix):
    sh(here, ORIGIN + LAYOUTS[layout])
    workspace, questions = here / "work" / prefix, QUESTIONS.replace("--recursive", "--recursive .")
    if "submodules" in layout:
        questions += (
            f"git -C {'' if prefix else 'apps/web/'}lib/deep rev-parse --show-prefix HEAD\n"
        )
    expected = sh(workspace, questions)
    there = send(here, workspace)
    assert sh(there, f"touch made.o\n{questions}") == expected
    assert sh(there, "cd ./$(git rev-parse --show-cdup); ls").count("origin.txt") == (not prefix)


def test_a_repository_with_no_commit(here):
    expected = sh(here, "git init -qb trunk; touch a; git status")
    assert sh(send(here, here), "git status") == expected


def test_a_sparse_checkout(here):
    sh(
        here,
        f"{ORIGIN}mkdir origin/docs; touch origin/docs/a; git -C origin add .; git -C origin commit -qm docs; {CLONE}",
    )
    sh(here, "git -C work sparse-checkout set --sparse-index apps")
    assert sh(send(here, here / "work/apps"), "git status --short") == ""


def test_credentials_hooks_and_other_worktrees_stay_here(here):
    sh(here, f"{ORIGIN}{SUBMODULES}{CLONE}; {UPDATE}")
    script = r"""
        git worktree add -q ../s3cret; git worktree lock ../s3cret; git -C ../s3cret checkout -q --detach
        git branch -qD s3cret; echo s3cret >.git/hooks/pre-commit
        git config remote.origin.url https://ci:s3cret@example.org/a.git
        git config remote.origin.pushurl ssh://git:s3cret@example.org/a.git
        git config remote.b.url 'https://ci:s3cret/x@example.org/b?token=s3cret'
        git config url.https://s3cret@example.org/.insteadOf https://example.com/@scope/
        git config http.proxy me:s3cret@proxy:3128
        git config credential.helper '!echo password=s3cret'
        git config github.token s3cret
        git -C apps/web/lib config http.https://example.org/.extraHeader 'Authorization: s3cret'
        printf '[http]\nextraheader = s3cret\n[a "b\\"c"]\nflag\ntext = "x\\ny \\\\ #"\n' >../included
        git config include.path "$PWD/../included"
        GIT_REFLOG_ACTION='pull https://ci:s3cret@example.org/a' git commit -q --allow-empty -m x
    """
    sh(here / "work", script)
    there = send(here, here / "work")
    assert sh(there, "grep -rl s3cret . || true; find .git -name hooks -o -name worktrees") == ""
    assert {
        "remote.origin.url\nhttps://example.org/a.git",
        "remote.origin.pushurl\nssh://git@example.org/a.git",
        "url.https://example.org/.insteadof\nhttps://example.com/@scope/",
        "http.proxy\nproxy:3128",
        'a.b"c.flag',
        'a.b"c.text\nx\ny \\ #',
    } <= set(sh(there, "git config --local --list -z").split("\0"))


def test_the_variables_of_a_calling_hook_are_ignored(here, monkeypatch):
    sh(here, ORIGIN + CLONE)
    monkeypatch.setenv("GIT_INDEX_FILE", str(here / "work/.git/index"))
    before = stamps(here)
    assert gather(here / "work/apps", here.parent / "scratch").prefix == "apps"
    assert stamps(here) == before


def test_outside_a_repository(here):
    with pytest.raises(OSError, match="is not in a git repository; run 'git init'"):
        gather(here, here.parent / "scratch")
