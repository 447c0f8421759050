"""The jobs that the entries under `jobs` stand for; a matrix makes a family of many."""

import itertools
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from yurt.spec.document import Mapping, mentions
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
from yurt.spec.model import Job, WorkerSpec
from yurt.spec.workers import Layer, combine

MAX_JOBS = 250_000
_JOB_NAME = re.compile(r"[^\x00-\x20\[\]-][^\x00-\x1f\[\]]*")

Axes = dict[str, tuple[str, ...]]


class JobReader:
    """Reads the entries under `jobs`. After a fault, the jobs are good only for finding more."""

    def __init__(self, scope: Scope, workers: Mapping, pools: Collection[str]) -> None:
        self._scope, self._workers, self._pools = scope, workers, pools
        self._env = variables("vars", scope.vars)
        self._workers_vary = mentions(workers, "matrix.")
        self._layers: dict[str, list[Layer]] = {}
        self._specs: dict[bytes, WorkerSpec] = {}

    def read(self, entries: Mapping) -> dict[str, Job]:
        faults, jobs = self._scope.faults, dict[str, Job]()
        for family, node, line, axes in self._families(entries):
            for job in self._expand(family, node, line, axes):
                if jobs.setdefault(job.name, job) is not job:
                    faults.add(line, f"two combinations are both named {job.name}")
        return jobs

    def _families(self, entries: Mapping) -> list[tuple[str, Mapping, int, Axes | None]]:
        """Counted before any is expanded."""
        faults, found, total = self._scope.faults, [], 0
        for family, key in entries.keys.items():
            if not _JOB_NAME.fullmatch(family):
                message = f"{family!r} cannot name a job; leave out brackets and any leading '-'"
                faults.add(key.line, message)
            if not isinstance(node := entries.values[family], Mapping):
                faults.add(key.line, f"job {family}: expected keys below it, such as 'run: make'")
                continue
            found.append((family, node, key.line, axes := _read_matrix(self._scope, node)))
            if (total := total + (_count(axes) if axes else 1)) > MAX_JOBS:
                faults.add(key.line, f"the file has more jobs than the limit of {MAX_JOBS:,}")
                raise faults.error()
        return found

    def _expand(self, family: str, node: Mapping, line: int, axes: Axes | None) -> Iterator[Job]:
        if not axes:
            # With a faulty matrix, its placeholders are not reported on top of that.
            yield self._job(self._scope.within(None if axes is None else {}), family, node, line)
            return
        varies = mentions(node, "matrix.") or ("worker" in node.values and self._workers_vary)
        names, template = [variable_for("matrix", key) for key in axes], None
        for values in itertools.product(*axes.values()):
            matrix = dict(zip(axes, values, strict=True))
            if template is None or varies:
                template = self._job(self._scope.within(matrix), family, node, line)
            label = ",".join(map("=".join, matrix.items()))
            env = self._env | dict(zip(names, values, strict=True))
            yield msgspec.structs.replace(template, name=f"{family}[{label}]", env=env)

    def _job(self, scope: Scope, family: str, node: Mapping, line: int) -> Job:
        values = JOB.read(scope, node, f"job {family}")
        base = self._base(scope, node, values)
        worker, sites = combine(scope, [*base, Layer(f"job {family}", node, values)])
        needs = dict.fromkeys(values.get("needs", ()))
        return Job(
            name=family,
            family=family,
            command=read_command(scope, node, values),
            # Shared, which saves memory, and asking the engine about each.
            worker=self._specs.setdefault(msgspec.msgpack.encode(worker), worker),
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
    return math.prod(map(len, axes.values()))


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
