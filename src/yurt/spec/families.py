"""The jobs that the entries under `jobs` stand for; a matrix makes a family of many."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec

from yurt.spec.document import Mapping, mentions
from yurt.spec.faults import Note
from yurt.spec.jobs import (
    JOB,
    MATRIX,
    base_layers,
    check_distinct,
    read_command,
    variable_for,
    variables,
)
from yurt.spec.kinds import Scope, as_mapping
from yurt.spec.lint import lint_command, lint_values, needs_lint
from yurt.spec.matrix import Axis
from yurt.spec.model import Job, WorkerSpec
from yurt.spec.workers import Layer, combine

MAX_JOBS = 250_000

Axes = dict[str, Axis]


class JobReader:
    """Reads the entries under `jobs`. After a fault, the jobs are good only for finding more."""

    def __init__(self, scope: Scope, workers: Mapping, pools: Collection[str]) -> None:
        self._scope, self._workers, self._pools = scope, workers, pools
        self._env = variables("vars", scope.vars)
        self._workers_vary = mentions(workers, "matrix.")
        self._layers: dict[str, list[Layer]] = {}
        self._specs: dict[bytes, WorkerSpec] = {}
        self.warnings: dict[str, list[Note]] = {}
        self.empty_globs: dict[str, Note] = {}

    def read(self, entries: Mapping) -> dict[str, Job]:
        """A family with an empty glob gives one job, only so that its needs are checked."""
        faults, jobs = self._scope.faults, dict[str, Job]()
        matrices = {}
        for family, node, line, axes in self._families(entries):
            if axes:
                matrices[family] = line
            for job in self._expand(family, node, line, axes):
                if jobs.setdefault(job.name, job) is not job:
                    faults.add(line, f"two combinations are both named {job.name}")
        for family, line in matrices.items():
            if family in jobs and jobs[family].family != family:
                faults.add(line, f"{family} also names a job of another matrix; rename it")
        return jobs

    def _families(self, entries: Mapping) -> list[tuple[str, Mapping, int, Axes | None]]:
        """Counted before any is expanded."""
        faults, found, total = self._scope.faults, [], 0
        for family, key in entries.keys.items():
            if not family or "\0" in family:
                faults.add(key.line, f"{family!r} cannot name a job")
            if not isinstance(node := entries.values[family], Mapping):
                faults.add(key.line, f"job {family}: expected keys below it, such as 'run: make'")
                continue
            found.append((family, node, key.line, axes := _read_matrix(self._scope, node)))
            if (total := total + (_count(axes) if axes else 1)) > MAX_JOBS:
                faults.add(key.line, f"the file has more jobs than the limit of {MAX_JOBS:,}")
                raise faults.error()
        return found

    def _expand(self, family: str, node: Mapping, line: int, axes: Axes | None) -> Iterator[Job]:
        for axis in axes.values() if axes else ():
            self._warn(family, axis.warnings)
            if axis.error:
                self.empty_globs.setdefault(
                    family, (axis.error[0], f"job {family}: {axis.error[1]}")
                )
                axes = None
        if not axes:
            # With a faulty matrix, its placeholders are not reported on top of that.
            yield self._job(self._scope.within(None if axes is None else {}), family, node, line)
            return
        varies = mentions(node, "matrix.") or ("worker" in node.values and self._workers_vary)
        names, template = [variable_for("matrix", key) for key in axes], None
        combinations = itertools.product(*(axis.values for axis in axes.values()))
        for values, name in zip(combinations, _names(family, axes), strict=True):
            if template is None or varies:
                scope = self._scope.within(dict(zip(axes, values, strict=True)))
                template = self._job(scope, family, node, line, lint=template is None)
            env = self._env | dict(zip(names, values, strict=True))
            yield msgspec.structs.replace(template, name=name, env=env)

    def _warn(self, family: str, notes: Iterable[Note]) -> None:
        for note in notes:
            self.warnings.setdefault(family, []).append(note)

    def _job(self, scope: Scope, family: str, node: Mapping, line: int, lint: bool = True) -> Job:
        values = JOB.read(scope, node, f"job {family}")
        base = self._base(scope, node, values)
        worker, sites = combine(scope, [*base, Layer(f"job {family}", node, values)])
        command = read_command(scope, node, values)
        if lint and needs_lint(values):
            self._warn(family, lint_command(scope.workspace, node, values))
        if lint and worker.env and ("$" in (text := "".join(worker.env.values())) or "~" in text):
            nodes = [*(layer.node for layer in base), node]
            self._warn(family, lint_values("env", (each.values.get("env") for each in nodes)))
        try:
            # Shared, which saves memory, and asking the engine about each.
            worker = self._specs.setdefault(msgspec.msgpack.encode(worker), worker)
        except UnicodeEncodeError:  # It holds a file's name that is not UTF-8.
            worker = self._specs.setdefault(ascii(worker).encode(), worker)
        needs = dict.fromkeys(values.get("needs", ()))
        return Job(
            name=family,
            family=family,
            command=command,
            worker=worker,
            env=self._env,
            needs=tuple(need for need in needs if need not in self._pools),
            pools=tuple(filter(self._pools.__contains__, needs)),
            timeout=values.get("timeout"),
            inputs=values.get("inputs"),
            outputs=values.get("outputs", ()),
            keep_outputs=values.get("keep_outputs", False),
            line=line,
            memory_site=sites.get("memory"),
            memory_max_site=sites.get("memory_max"),
        )

    def _base(self, scope: Scope, node: Mapping, values: dict[str, Any]) -> list[Layer]:
        name = values.get("worker", "")
        if self._workers_vary or not self._layers.get(name):
            self._layers[name] = base_layers(scope, self._workers, node, values)
        return self._layers[name]


def _count(axes: Axes) -> int:
    return math.prod(len(axis.values) for axis in axes.values())


def _names(family: str, axes: Axes) -> list[str]:
    pairs = ([f"{key}={label}" for label in axis.labels] for key, axis in axes.items())
    names = [f"{family}[{','.join(each)}]" for each in itertools.product(*pairs)]
    # Files' names may hold commas, or look like another's escapes.
    if any(axis.is_glob for axis in axes.values()) and len(set(names)) < len(names):
        seen = Counter[str]()
        for index, name in enumerate(names):
            seen[name] += 1
            names[index] = name if seen[name] == 1 else f"{name}#{seen[name]}"
    return names


def _read_matrix(scope: Scope, job: Mapping) -> Axes | None:
    """The matrix's values by key: empty if there is none, None if it has a fault."""
    if (node := job.values.get("matrix")) is None:
        return {}
    axes: Axes | None = scope.within({}).read(MATRIX, node, "matrix")
    if axes is None or len(axes) < len(as_mapping(node).values):
        return None
    check_distinct(scope, "matrix", node)
    if (count := _count(axes)) > MAX_JOBS:
        scope.faults.add(node.line, f"matrix: {count:,} jobs are over the limit of {MAX_JOBS:,}")
        return None
    return axes
