"""A cached job's key: all that decides what it makes, in parts that can be named."""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from glob import escape
from pathlib import Path

import msgspec
from msgspec import Struct

from yurt.base.printing import printable
from yurt.config.project import Project
from yurt.files.globs import Globber, outside_of
from yurt.files.manifest import Manifest, diff, state_paths, walk
from yurt.files.scanner import Scanner
from yurt.model.jobs import Job
from yurt.store.cache import Cache, decode_manifest, encode_manifest

REUSE_SECONDS = 2.0
INPUTS, NEEDS = "inputs", "needs"
_NOUNS = {INPUTS: "its input", NEEDS: "the needed output"}


class Scan(Struct):
    manifest: Manifest
    encoded: bytes
    digest: bytes


class Key(Struct):
    text: str
    parts: dict[str, bytes]
    scans: dict[str, Scan]


class Keys:
    """Jobs that take the same files share one scan of them, until `forget_scans`."""

    def __init__(self, project: Project, scanner: Scanner, state: Path) -> None:
        self._scanner, self._state = scanner, state_paths(project.workspace, state)
        self._project = project
        self._values: dict[tuple[str, str], frozenset[str]] = {}
        self._outputs = {
            output: _for_any_value(output, job)
            for job in project.jobs.values()
            for output in job.outputs
        }
        self.forget_scans()

    def forget_scans(self) -> None:
        self._scans: dict[object, Scan] = {}
        self._stale: dict[tuple[str, ...], list[str]] = {}
        self._globber, self._began = Globber(self._project.workspace), time.monotonic()
        self.match = cache(self._globber.match)

    def forget_old_scans(self) -> None:
        if time.monotonic() - self._began > REUSE_SECONDS:
            self.forget_scans()

    def key_of(
        self, job: Job, file_env: Mapping[str, str], images: Mapping[str, str | None]
    ) -> Key:
        """`images` has the id of each image. Raises OSError if a file cannot be read."""
        spec, scans = job.worker, self.scans_of(job)
        values: dict[str, object] = {
            # A job's outputs may hold the workspace's path, or the job's name.
            "its name": (str(self._project.workspace), job.name),
            "its command": job.command,
            "its arguments": job.args or (),
            "its image": (spec.image, images.get(spec.image or "")),
            "its dir or path": (job.dir, job.path),
            "its constraints": spec.constraints and [*map(str, spec.constraints)],
            "its list of outputs": sorted(job.outputs),
        }
        if job.needs and (stale := self._stale_outputs(job)):
            values["what lies beside the outputs of a matrix that it needs"] = stale
        for name, service in spec.services.items():
            image = images.get(service.worker.image or "")
            passed = [os.environ.get(variable) for variable in service.worker.pass_env]
            values[f"its service {name}"] = msgspec.to_builtins(service.work()), image, passed
        values |= {f"pass_env {name}": os.environ.get(name) for name in spec.pass_env}
        values |= {f"env {name}": value for name, value in {**file_env, **spec.env}.items()}
        values |= {f"${name}": value for name, value in job.env.items()}
        parts = {name: _digest(ascii(value).encode()) for name, value in values.items()}
        parts |= {name: scan.digest for name, scan in scans.items()}
        text = _digest(msgspec.msgpack.encode(parts, order="sorted")).hex()
        return Key(text, parts, scans)

    def scans_of(self, job: Job, *, afresh: bool = False) -> dict[str, Scan]:
        scans, globber = self._scans, self._globber
        if afresh or globber.errors:
            scans, globber = {}, Globber(self._project.workspace)
        needed = self._project.outputs_before(job) if job.needs else ()
        wanted = {
            INPUTS: (job.inputs or (), frozenset[str]()),
            NEEDS: (needed, self._handed_out(job) if needed else frozenset[str]()),
        }
        for patterns, without in wanted.values():
            if (patterns, without) not in scans:
                manifest = self._scan(globber, patterns, without, follow_links=True)
                encoded = encode_manifest(manifest)
                scans[patterns, without] = Scan(manifest, encoded, _digest(encoded))
        return {part: scans[files] for part, files in wanted.items()}

    def outputs_of(self, job: Job, globber: Globber | None = None) -> Manifest:
        globber = globber or Globber(self._project.workspace)
        return self._scan(globber, job.outputs, frozenset(), follow_links=False)

    def _scan(
        self, globber: Globber, patterns: Iterable[str], without: frozenset[str], follow_links: bool
    ) -> Manifest:
        """What the patterns match, with digests. Raises OSError for all that cannot be read."""
        tops = outside_of(set[str]().union(*map(globber.match, patterns)), self._state)
        for unreadable, reason in globber.errors.items():
            raise OSError(0, reason, unreadable)
        root, without = self._project.workspace, without | self._state
        found = walk(root, tops, follow_links=follow_links, without=without, strict=True)
        return self._scanner.hashed(found)

    def _stale_outputs(self, job: Job) -> list[str]:
        """The outputs of matrix jobs that are gone. A job that globs their folder reads them."""
        if job.needs not in self._stale:
            patterns = {self._outputs.get(path) for path in self._project.outputs_before(job)}
            found = (path for text in filter(None, patterns) for path in self.match(text))
            self._stale[job.needs] = sorted(set(found) - self._outputs.keys())
        return self._stale[job.needs]

    def _handed_out(self, job: Job) -> frozenset[str]:
        """The files that a matrix has one job for, if this job lists its own as an input."""
        for variable, value in job.env.items():
            if variable.startswith("MATRIX_") and value in (job.inputs or ()):
                if (key := (job.family, variable)) not in self._values:
                    family = self._project.members[job.family]
                    self._values[key] = frozenset(member.env[variable] for member in family)
                return self._values[key]
        return frozenset()


def _for_any_value(output: str, job: Job) -> str | None:
    """A pattern for what the job's matrix would make in that place, if the output varies."""
    values = (value for name, value in job.env.items() if name.startswith("MATRIX_"))
    names = sorted(filter(None, map(os.path.basename, values)), key=len, reverse=True)
    fixed = re.split("|".join(map(re.escape, names)), output) if names else []
    return "*".join(map(escape, fixed)) if len(fixed) > 1 and any(fixed) else None


def what_changed(store: Cache, before: dict[str, bytes], key: Key) -> str:
    changed = (name for name in key.parts | before if key.parts.get(name) != before.get(name))
    return ", ".join(
        _which_file(store, name, before[name], key.scans[name])
        if name in _NOUNS
        else f"{name} changed"
        for name in changed
    )


def _which_file(store: Cache, part: str, digest: bytes, now: Scan) -> str:
    with suppress(OSError, msgspec.DecodeError):
        before = decode_manifest(Path(store.blob(digest)).read_bytes())
        changes = diff(before, decode_manifest(now.encoded))
        for path, how in changes.items():
            more = f" (and {len(changes) - 1} more)" if len(changes) > 1 else ""
            return f"{_NOUNS[part]} {printable(path)} {how}{more}"
    return f"{_NOUNS[part]}s changed"


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
