"""What git needs on another machine to answer as it does here.

Whatever the layout here, the repository and each submodule get a plain `.git` folder of their own.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from yurt.files.git.command import GitError, run_git, top_of_repository
from yurt.files.globs import folders_of

_SHARED = ("shallow", "info/exclude", "info/attributes", "info/grafts")
# A worktree's own: its index, and the state of a merge, rebase or bisection that is under way.
_OWN = (
    *("index", "sharedindex.*", "info/sparse-checkout", "ORIG_HEAD", "MERGE_*", "REBASE_HEAD"),
    *("CHERRY_PICK_HEAD", "REVERT_HEAD", "BISECT_*", "rebase-*/*", "sequencer/*"),
)
_OBJECT = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,}|pack/[^.].*\.(pack|idx|rev|promisor|mtimes)")
# Keys taken even from the user's config: they decide what is modified, and a hash's length.
_INHERITED = ("core.autocrlf", "core.eol", "core.abbrev")
_CREDENTIALS = (
    r"credential\..*|http\.(.*\.)?(extraheader|cookiefile|(proxy)?ssl(key|cert))"
    r"|core\.(askpass|sshcommand)|.*\.[^.]*(pass|password|token|secret|apikey)"
)
# Keys that name paths or programs of this machine, or a layout that the copy does not have.
_LOCAL = (
    r"include(if)?\..*|hook\..*|index\.sparse|extensions\.(worktreeconfig|refstorage)"
    r"|core\.(bare|worktree|hookspath|fsmonitor|splitindex|untrackedcache)"
)
_URL = r"(?i)\b([a-z][a-z0-9+.-]*://)([^\s/]*@|[^\s/:@]*:(?![0-9]*/)\S*@)?([^\s?]*)(\?\S*)?"
_GITLINK = "160000"


class GitMetadata(Struct, frozen=True):
    prefix: str  # The workspace's path below the top of its repository; "" if it is the top.
    #: By path below that top, what to pack there. A folder comes before its contents, which are
    #: listed too: pack it without recursion.
    files: dict[str, Path]


def gather(workspace: Path, scratch: Path) -> GitMetadata:
    """Edited copies go in `scratch`, which must last until they are packed. Raises OSError."""
    top, prefix = _locate(workspace)
    scratch.mkdir(parents=True, exist_ok=True)
    files = dict(_repository(top, prefix, scratch.absolute()))
    files |= {folder: top / folder for folder in folders_of([prefix, *files]) - files.keys()}
    if prefix:
        files[prefix] = top / prefix
    return GitMetadata(prefix, dict(sorted(files.items(), key=lambda item: item[0].split("/"))))


def _locate(folder: Path) -> tuple[Path, str]:
    top = Path(_line(folder, "rev-parse", "--show-toplevel"))
    return top, _line(folder, "rev-parse", "--show-prefix").removesuffix("/")


def _repository(top: Path, prefix: str, scratch: Path) -> Iterator[tuple[str, Path]]:
    """The entries of its `.git`, and of those of its submodules below `prefix`."""
    own = top / _line(top, "rev-parse", "--git-dir")
    shared = top / _line(top, "rev-parse", "--git-common-dir")
    copy = Path(tempfile.mkdtemp(prefix="git-", dir=scratch)) / ".git"
    for folder in ("objects/info", "objects/pack", "refs/heads", "refs/tags"):
        (copy / folder).mkdir(parents=True)
    _write(copy / "config", _portable_config(top))
    _write_refs(top, copy)
    _copy_state(own, shared, copy)
    stores = [shared / "objects", *_alternates(top)]
    submodules = _prepare_index(top, prefix, copy, stores[0])

    for store in reversed(stores):
        yield from ((f".git/objects/{name}", path) for name, path in _objects(store))
    for path in (copy, *copy.rglob("*")):
        yield str(path.relative_to(copy.parent)), path
    for name in submodules:
        inner = top / name
        if (inner / ".git").exists() and not inner.is_symlink() and not _locate(inner)[1]:
            yield from ((f"{name}/{path}", file) for path, file in _repository(inner, "", scratch))


def _portable_config(top: Path) -> str:
    """The settings that may leave this machine. Included files stay behind, so theirs are added."""
    lines, words = [], _git(top, "config", "--list", "--show-scope", "-z").split("\0")
    for scope, entry in zip(words[::2], words[1::2], strict=False):
        key, has_value, value = entry.partition("\n")
        if scope not in ("local", "worktree") and key not in _INHERITED:
            continue
        if re.fullmatch(f"{_CREDENTIALS}|{_LOCAL}", key):
            continue
        section, _, rest = key.partition(".")
        subsection, dot, name = rest.rpartition(".")
        if name == "proxy" and value:  # A proxy's scheme may be left out.
            value = re.sub(r"^(\w+://)?.*@", r"\1", value)
        header = f"{section} {_quoted(subsection)}" if dot else section
        lines += [f"[{header}]", f"\t{name} = {_quoted(value)}" if has_value else f"\t{name}"]
    return "".join(f"{line}\n" for line in lines)


def _without_credentials(text: str) -> str:
    """Strip each URL. Over HTTP a token may also stand as the user, or in the query."""

    def bare(url: re.Match[str]) -> str:
        scheme, user, rest = url[1], url[2], url[3]
        if user and "ssh" in scheme.lower():
            return f"{scheme}{user[:-1].partition(':')[0]}@{rest}"
        return scheme + rest

    return re.sub(_URL, bare, text)


def _quoted(text: str) -> str:
    escaped = re.sub(r'["\\]', r"\\\g<0>", _without_credentials(text)).replace("\n", r"\n")
    return f'"{escaped}"'


def _write_refs(top: Path, copy: Path) -> None:
    """Asking git covers loose and packed refs, those of a worktree, and a reftable."""
    branch = _line(top, "branch", "--show-current")
    current = f"refs/heads/{branch}"
    _write(copy / "HEAD", f"ref: {current}\n" if branch else _git(top, "rev-parse", "HEAD"))
    packed = []
    listed = _git(top, "for-each-ref", "--format=%(objectname) %(refname) %(symref)")
    for target, name, symbolic in (line.split(" ") for line in listed.split("\n")[:-1]):
        if symbolic or name == current:  # Build scripts read the current branch's file.
            _write(copy / name, f"ref: {symbolic}\n" if symbolic else f"{target}\n")
        else:
            packed.append(f"{target} {name}\n")
    _write(copy / "packed-refs", "".join(packed))


def _copy_state(own: Path, shared: Path, copy: Path) -> None:
    for folder, patterns in ((shared, _SHARED), (own, _OWN)):
        for file in (path for pattern in patterns for path in folder.glob(pattern)):
            if file.is_file() and file.suffix != ".lock":
                (target := copy / file.relative_to(folder)).parent.mkdir(exist_ok=True)
                shutil.copy2(file, target)
    # HEAD's log tells `git status` where it was detached. It has the arguments of each `git pull`.
    for folder, name in ((own, "logs/HEAD"), (own, "FETCH_HEAD"), (shared, "logs/refs/stash")):
        if (folder / name).is_file():
            _write(copy / name, _without_credentials(os.fsdecode((folder / name).read_bytes())))


def _alternates(top: Path) -> Iterator[Path]:
    for line in _git(top, "-c", "core.quotePath=true", "count-objects", "-v").split("\n"):
        label, _, path = line.partition(": ")
        if label == "alternate":
            if path.startswith('"'):  # Quoted as in C.
                path = os.fsdecode(path[1:-1].encode().decode("unicode_escape").encode("latin-1"))
            yield top / path


def _objects(store: Path) -> Iterator[tuple[str, Path]]:
    """The objects, less the indexes that span a whole store, since several stores become one."""
    for file in store.glob("*/*"):
        if _OBJECT.fullmatch(name := f"{file.parent.name}/{file.name}"):
            yield file.parent.name, file.parent.resolve()
            yield name, file.resolve()


def _prepare_index(top: Path, prefix: str, copy: Path, store: Path) -> list[str]:
    """Marks the files outside `prefix` as absent on purpose. Gives the submodules inside it."""
    # Git works on the copy, as even reading an index can touch the files beside it.
    on_copy = (f"--git-dir={copy}", f"--work-tree={top}")
    _write(alternates := copy / "objects/info/alternates", f"{store}\n")
    submodules, outside = set[str](), []
    for entry in _git(top, *on_copy, "ls-files", "--stage", "-z").split("\0")[:-1]:
        facts, _, path = entry.partition("\t")
        if prefix and not path.startswith(f"{prefix}/"):
            if facts.endswith(" 0"):  # A file with a conflict cannot be marked.
                outside.append(f"{path}\0")
        elif facts.startswith(_GITLINK):
            submodules.add(path)
    if outside:
        marking = ("update-index", "--skip-worktree", "-z", "--stdin")
        _git(top, *on_copy, *marking, stdin="".join(outside))
    alternates.unlink()
    return sorted(submodules)


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(os.fsencode(text))


def _line(folder: Path, *arguments: str) -> str:
    return _git(folder, *arguments).removesuffix("\n")


def _git(folder: Path, *arguments: str, stdin: str = "") -> str:
    try:
        return run_git(folder, *arguments, stdin=stdin)
    except GitError as error:
        if not top_of_repository(folder):
            fix = "run 'git init', or remove 'git: true'"
            raise OSError(f"{folder} is not in a git repository; {fix}") from None
        raise OSError(f"git cannot read the repository at {folder}: {error}") from None
