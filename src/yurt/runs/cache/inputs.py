"""The files that a cached job's `inputs` stand for."""

import os
from collections.abc import Collection, Container
from contextlib import suppress
from functools import cache, cached_property
from glob import escape
from pathlib import Path

from msgspec import Struct

from yurt.base.atomic import DRAFT_PREFIX
from yurt.files.git.ignored import Ignored
from yurt.files.globs import (
    WILDCARD,
    AnyOf,
    Globber,
    Patterns,
    alternatives,
    fixed_part,
    holds_any,
    is_within,
    outside_of,
)
from yurt.files.manifest import Manifest, state_of, walk
from yurt.files.scanner import Scanner
from yurt.model.jobs import Job
from yurt.runs.cache import trees
from yurt.runs.cache.declared import DeclaredOutputs
from yurt.runs.cache.trees import Tree

INPUT = "its input"
_NOTHING = Patterns(())


class Workspace(Struct):
    """What all of a run's looks at the workspace share."""

    root: Path
    scanner: Scanner
    ignored: Ignored
    own_paths: frozenset[str]  # yurt's state folder and cache, if they lie inside.
    umask: int
    own_paths_around: frozenset[str]  # The same, if they lie elsewhere in the repository.


class Derived:
    """Python's bytecode, which any import writes and renews, and yurt's own drafts."""

    def __contains__(self, path: object) -> bool:
        name = str(path).rpartition("/")[2]
        return name == "__pycache__" or name.startswith(DRAFT_PREFIX)


def derived_unless_named(patterns: Collection[str]) -> Container[str]:
    return () if any("__pycache__" in pattern for pattern in patterns) else Derived()


class Scan(Struct):
    tree: Tree
    has_matches: bool


class _Noticing:
    """Says what `paths` says, and notes whether it ever said yes."""

    def __init__(self, paths: Container[str]) -> None:
        self._paths, self.has_met_one = paths, False

    def __contains__(self, path: object) -> bool:
        self.has_met_one |= (is_in := path in self._paths)
        return is_in


class InputScans:
    """Reads each pattern once, for all the jobs that have it. The methods raise OSError."""

    def __init__(self, workspace: Workspace, declared: DeclaredOutputs) -> None:
        self.globber = Globber(workspace.root)
        self._workspace, self._declared = workspace, declared
        self._scans: dict[tuple[str, tuple[str, ...], Patterns | None], Scan | None] = {}
        self._outputs_around = cache(self._outputs_in_line_with)

    def patterns_of(self, job: Job) -> list[str]:
        if job.inputs is not None:
            return list(job.inputs)
        # A job's output folder is no input, but a committed file that it leaves out of that is.
        excluded = Patterns(job.excluded_outputs)
        tracked = self._workspace.ignored.tracked if excluded else []
        return [".", *(escape(path) for path in tracked if is_within(path, excluded))]

    def not_inputs(self, job: Job) -> Patterns:
        """The outputs that are no part of the job's key, unless an input names them."""
        return (self._outputs_around if job.inputs is None else self._declared.of_family)(
            job.family
        )

    def scan(self, pattern: str, job: Job) -> Scan:
        """Most patterns meet no job's outputs, and then all jobs share one scan."""
        key = pattern, job.excluded_inputs
        if (*key, None) not in self._scans:
            outputs = _Noticing(self._declared.all)
            files, has_matches = self._walk(*key, outputs)
            self._scans[*key, None] = None if outputs.has_met_one else self._of(files, has_matches)
        if scan := self._scans[*key, None]:
            return scan
        left_out = self.not_inputs(job)
        if is_within(fixed_part(pattern), left_out):
            left_out = _NOTHING
        if not (scan := self._scans.get((*key, left_out))):
            scan = self._scans[*key, left_out] = self._of(*self._walk(*key, left_out))
        return scan

    @cached_property
    def around(self) -> Tree | None:
        """The rest of the repository, for a workspace that is a folder of one."""
        workspace = self._workspace
        paths = outside_of(workspace.ignored.around(), workspace.own_paths_around)
        states = {path: state_of(f"{workspace.root}/{path}", follow_link=True) for path in paths}
        files = {path: state for path, state in states.items() if state}
        return self._of(files, has_matches=True).tree if files else None

    def _outputs_in_line_with(self, family: str) -> Patterns:
        """Its own outputs, those of later jobs, and those that its needs stand for in the key.

        A later job may rewrite sources, as a formatter does, and those stay inputs.
        """
        later = {
            output
            for job in self._declared.after(family)
            for output in job.outputs
            if output not in (job.inputs or ())
        }
        if later:
            outputs, tracked = Patterns(later), self._workspace.ignored.tracked
            committed = [path for path in tracked if is_within(path, outputs)]
            later = {text for text in later if not holds_any(text, committed)}
        needs = (job for job in self._declared.needed_by_all_of(family) if not job.excluded_outputs)
        earlier = {output for job in needs if job.command for output in job.outputs}
        return Patterns(later | earlier | self._declared.of_family(family).names)

    def _of(self, files: Manifest, has_matches: bool) -> Scan:
        files = self._workspace.scanner.hashed(files)
        return Scan(trees.of_files(files, INPUT, self._workspace.umask), has_matches)

    def _walk(
        self, pattern: str, excluded: tuple[str, ...], outputs: Container[str]
    ) -> tuple[Manifest, bool]:
        """The pattern's files, and whether it matches anything at all."""
        never = AnyOf(self._workspace.own_paths, Patterns(excluded), outputs)
        found, has_matches = Manifest(), False
        is_plain = "{" not in pattern or os.path.lexists(self._workspace.root / pattern)
        for text in map(_as_folder, [pattern] if is_plain else alternatives(pattern)):
            tops = self.globber.match(text)
            if self.globber.errors:
                unreadable, reason = self.globber.errors.popitem()
                self.globber = Globber(self._workspace.root)
                raise OSError(0, reason, unreadable)
            has_matches |= bool(tops)
            found |= self._less_ignored(text, outside_of(tops, never), never)
        if pattern == ".":  # As for git, which has no empty folders to give to another checkout.
            paths = (path for path, state in found.items() if state.link or not state.is_folder)
            return {path: found[path] for path in paths}, has_matches
        return self._less_full_folders(found), has_matches

    def _less_ignored(self, pattern: str, tops: set[str], never: Container[str]) -> Manifest:
        """What git ignores counts if the pattern names it, or if the pattern finds nothing else."""
        root, ignored = self._workspace.root, self._workspace.ignored
        derived = derived_unless_named([pattern])
        if not tops or (tops == {pattern} and not os.path.isdir(f"{root}/{pattern}")):
            return walk(root, tops, follow_links=True, strict=True)
        without, tops = AnyOf(never, derived), outside_of(tops, derived)
        if not is_within(fixed_part(pattern), ignored):
            found = self._not_ignored(pattern, tops, without)
            if ignored.forget_if_outdated(found, expected=self._declared.all):
                found = self._not_ignored(pattern, tops, without)
            names = (os.path.basename(path) for path in found if not found[path].is_folder)
            if pattern == "." or any(not name.startswith(".git") for name in names):
                return found
        return walk(root, tops, follow_links=True, without=without, strict=True)

    def _not_ignored(self, pattern: str, tops: set[str], without: Container[str]) -> Manifest:
        root, ignored = self._workspace.root, self._workspace.ignored
        named = set[str]()
        if WILDCARD.search(pattern) and os.path.basename(pattern) != "*":
            named = {top for top in tops if top in ignored and not os.path.isdir(root / top)}
            named = {top for top in named if not is_within(os.path.dirname(top), ignored)}
        tops, without = outside_of(tops, ignored), AnyOf(without, ignored)
        found = walk(root, tops, follow_links=True, without=without, strict=True)
        return found | walk(root, named, follow_links=True, strict=True)

    def _less_full_folders(self, files: Manifest) -> Manifest:
        """A folder counts only if it is empty, since outputs and ignored files bring theirs."""
        holders = AnyOf(set(map(os.path.dirname, files)), self._declared.folders)
        return {
            path: state
            for path, state in files.items()
            if state.link or not state.is_folder or (path not in holders and self._is_empty(path))
        }

    def _is_empty(self, folder: str) -> bool:
        with suppress(FileNotFoundError):
            return not os.listdir(self._workspace.root / folder)
        return False


def _as_folder(pattern: str) -> str:
    """`docs/**` means the same as `docs`."""
    folder, last = os.path.split(pattern)
    return (folder or ".") if last == "**" else pattern
