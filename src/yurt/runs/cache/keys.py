"""A cached job's key: all that decides what it makes, in parts that can be named."""

import hashlib
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from glob import escape
from pathlib import Path

import msgspec
from msgspec import Struct

from yurt.base.printing import printable
from yurt.config.project import Project
from yurt.files.contents import Items, Scanner, Snapshot
from yurt.files.globs import Globber
from yurt.model.specs import Job
from yurt.store.cache import Cache

REUSE_SECONDS = 2.0
INPUTS, NEEDS = "inputs", "needs"
_NOUNS = {INPUTS: "its input", NEEDS: "the needed output"}


class Files(Struct):
    snapshot: Snapshot
    manifest: bytes
    digest: bytes


class Key(Struct):
    text: str
    parts: dict[str, bytes]
    files: dict[str, Files]


class Keys:
    """Jobs that take the same files share one scan of them, until `forget_scans`."""

    def __init__(self, project: Project, scanner: Scanner) -> None:
        self._scanner = scanner
        self.use(project)

    def use(self, project: Project) -> None:
        self._project = project
        self._values: dict[tuple[str, str], frozenset[bytes]] = {}
        self._outputs = {
            output: _for_any_value(output, job)
            for job in project.jobs.values()
            for output in job.outputs
        }
        self.forget_scans()

    def forget_scans(self) -> None:
        self._scans: dict[object, Files] = {}
        self._has_match: dict[str, bool] = {}
        self._strays: dict[tuple[str, ...], list[str]] = {}
        self.globber, self._began = Globber(self._project.workspace), time.monotonic()

    def forget_old_scans(self) -> None:
        if time.monotonic() - self._began > REUSE_SECONDS:
            self.forget_scans()

    def has_match(self, pattern: str) -> bool:
        known = self._has_match
        if pattern not in known:
            known[pattern] = bool(self.globber.match(pattern))
        return known[pattern]

    def key_of(self, job: Job, file_env: Mapping[str, str], images: list[str | None]) -> Key:
        """Raises OSError if a file cannot be read."""
        spec, files = job.worker, self.files_of(job)
        values: dict[str, object] = {
            # What it makes may hold the workspace's path, or its own name.
            "its name": (str(self._project.workspace), job.name),
            "its command": job.command,
            "its arguments": job.args or (),
            "its image": (spec.image, images[0]),
            "its dir or path": (job.dir, job.path),
            "its constraints": spec.constraints and [*map(str, spec.constraints)],
            "its list of outputs": sorted(job.outputs),
        }
        if job.needs and (strays := self._strays_before(job)):
            values["what lies beside the outputs of a matrix that it needs"] = strays
        for (name, service), image in zip(spec.services.items(), images[1:], strict=True):
            passed = [os.environ.get(each) for each in service.worker.pass_env]
            values[f"its service {name}"] = msgspec.to_builtins(service.work()), image, passed
        values |= {f"pass_env {name}": os.environ.get(name) for name in spec.pass_env}
        values |= {f"env {name}": value for name, value in {**file_env, **spec.env}.items()}
        values |= {f"${name}": value for name, value in job.env.items()}
        parts = {name: _digest(ascii(value).encode()) for name, value in values.items()}
        parts |= {name: each.digest for name, each in files.items()}
        text = _digest(msgspec.msgpack.encode(parts, order="sorted")).hex()
        return Key(text, parts, files)

    def files_of(self, job: Job, *, afresh: bool = False) -> dict[str, Files]:
        scans, globber = self._scans, self.globber
        if afresh or globber.errors:
            scans, globber = {}, Globber(self._project.workspace)
        needed = self._project.outputs_before(job) if job.needs else ()
        wanted = {
            INPUTS: (job.inputs or (), frozenset[bytes]()),
            NEEDS: (needed, self._handed_out(job) if needed else frozenset[bytes]()),
        }
        for each in wanted.values():
            if each not in scans:
                found = self._scanner.snapshot(globber, each[0], follow_links=True, without=each[1])
                manifest = msgspec.msgpack.encode(sorted(found.items.items()))
                scans[each] = Files(found, manifest, _digest(manifest))
        return {name: scans[each] for name, each in wanted.items()}

    def _strays_before(self, job: Job) -> list[str]:
        """What jobs that have left a needed matrix may have made. A merge would read it too."""
        if job.needs not in self._strays:
            patterns = {self._outputs.get(each) for each in self._project.outputs_before(job)}
            found = (path for each in filter(None, patterns) for path in self.globber.match(each))
            self._strays[job.needs] = sorted(set(found) - self._outputs.keys())
        return self._strays[job.needs]

    def _handed_out(self, job: Job) -> frozenset[bytes]:
        """The files that a matrix has one job for, if this job lists its own as an input."""
        for variable, value in job.env.items():
            if variable.startswith("MATRIX_") and value in (job.inputs or ()):
                if (key := (job.family, variable)) not in self._values:
                    family = self._project.members[job.family]
                    self._values[key] = frozenset(
                        os.fsencode(each.env[variable]) for each in family
                    )
                return self._values[key]
        return frozenset()


def _for_any_value(output: str, job: Job) -> str | None:
    """A pattern for what the job's matrix would make in that place, if the output varies."""
    values = (value for name, value in job.env.items() if name.startswith("MATRIX_"))
    names = sorted(filter(None, map(os.path.basename, values)), key=len, reverse=True)
    fixed = re.split("|".join(map(re.escape, names)), output) if names else []
    return "*".join(map(escape, fixed)) if len(fixed) > 1 and any(fixed) else None


def what_changed(cache: Cache, before: dict[str, bytes], key: Key) -> str:
    changed = (name for name in key.parts | before if key.parts.get(name) != before.get(name))
    return ", ".join(
        _which_file(cache, name, before[name], key.files[name].snapshot.items)
        if name in _NOUNS
        else f"{name} changed"
        for name in changed
    )


def _which_file(cache: Cache, part: str, digest: bytes, now: Items) -> str:
    with suppress(OSError, msgspec.DecodeError):
        manifest = Path(cache.blob(digest)).read_bytes()
        before = dict(msgspec.msgpack.decode(manifest, type=list[tuple[bytes, tuple[int, bytes]]]))
        if paths := sorted(path for path in before | now if before.get(path) != now.get(path)):
            how = (
                "is new" if paths[0] not in before else "changed" if paths[0] in now else "is gone"
            )
            more = f" (and {len(paths) - 1} more)" if paths[1:] else ""
            return f"{_NOUNS[part]} {shown(paths[0])} {how}{more}"
    return f"{_NOUNS[part]}s changed"


def shown(path: bytes) -> str:
    return printable(os.fsdecode(path))


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
