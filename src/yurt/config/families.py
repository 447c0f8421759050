"""The jobs that the entries under `jobs` stand for; a matrix makes a family of many."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from yurt.base.errors import InputError
from yurt.base.faults import Note
from yurt.config.document.kinds import Scope, ValueKind
from yurt.config.document.nodes import MAX_JOBS, Mapping, is_empty, mentions
from yurt.config.keys import foreign_keys
from yurt.config.keys.commands import read_command
from yurt.config.keys.jobs import CONTROL_KEYS, GATHERING_KEYS, JOB, check_distinct
from yurt.config.keys.matrix import NEVER_RUNS, Matrix, read_matrix
from yurt.config.keys.nomad_keys import located_obstacles
from yurt.config.keys.patterns import optional_in, split_exclusions
from yurt.config.keys.workers import Layer, base_layers, combine
from yurt.config.names import variable_for, variables
from yurt.config.project import LateMatrix
from yurt.model.jobs import NO_CONTROL, Control, Job, When
from yurt.model.scripts import SHEBANG, most_arguments
from yurt.model.specs import WorkerSpec

_MATRIX = ValueKind(read_matrix, {})
_TAKEN_AS_READ = {"timeout", "keep_outputs", "args", "dir", "description"}
_ARGS_UNUSED = (
    'args: the script would not get them all; write "$@" where they belong, '
    """or a line ': "$@"' if it gets them in another way"""
)
_ONLY_EXCLUSIONS = "outputs: '!' only leaves files out; also name the folder that holds them"
_MAKE_IT_LATE = "if a job that it needs makes the files, add 'late: true'"


class JobReader:
    """Reads the entries under `jobs`. After a fault, the jobs are good only for finding more."""

    def __init__(
        self, scope: Scope, workers: Mapping, pools: Collection[str], shared: Layer
    ) -> None:
        """`shared` has the top-level keys that hold for every job."""
        self._scope, self._workers, self._pools, self._shared = scope, workers, pools, shared
        self._env = variables("vars", scope.vars)
        self._workers_vary = mentions(workers, "matrix.")
        self._layers: dict[str, list[Layer]] = {}
        self._specs: dict[bytes, WorkerSpec] = {}
        self.warnings: dict[str, list[Note]] = {}
        self.nomad_obstacles: set[Note] = set()
        self.empty_globs: dict[str, Note] = {}
        self.late: dict[str, LateMatrix] = {}
        self.matrix_keys: dict[str, tuple[str, ...]] = {}

    def read(self, entries: Mapping) -> dict[str, Job]:
        """Every job by name. A family with no values gives one, so that its needs are checked."""
        faults, jobs = self._scope.faults, dict[str, Job]()
        nodes, matrices = self._families(entries)
        valid = {family: matrix for family, matrix in matrices.items() if matrix}
        self.matrix_keys = {family: matrix.keys for family, matrix in valid.items()}
        if any(axis.patterns for matrix in valid.values() for axis in matrix.axes.values()):
            self._find_late(entries, nodes, valid)
        for family, node in nodes.items():
            line = entries.keys[family].line
            if family in matrices:
                found = self._expand(family, node, line, matrices[family])
            else:
                found = iter([self._job(self._scope.within({}), family, node, line)])
            for job in found:
                if jobs.setdefault(job.name, job) is not job:
                    faults.add(line, f"two combinations are both named {job.name}")
        for family in matrices:
            if family in jobs and jobs[family].family != family:
                message = f"{family} also names a job of another matrix; rename it"
                faults.add(entries.keys[family].line, message)
        return jobs

    def _families(self, entries: Mapping) -> tuple[dict[str, Mapping], dict[str, Matrix | None]]:
        """Each entry's node and matrix (None after a fault). Counts jobs before any is made."""
        faults, total = self._scope.faults, 0
        nodes, matrices = {}, dict[str, Matrix | None]()
        for family, key in entries.keys.items():
            if not family or "\0" in family:
                faults.add(key.line, f"{family!r} cannot name a job")
            if not isinstance(node := entries.values[family], Mapping):
                faults.add(key.line, f"job {family}: expected keys below it, such as 'run: make'")
                continue
            nodes[family], matrix = node, None
            if _has_matrix(node):
                matrices[family] = matrix = self._matrix(node)
            if (total := total + (matrix.most_jobs if matrix else 1)) > MAX_JOBS:
                problem = f"the file has more jobs than the limit of {MAX_JOBS:,}"
                raise faults.fatal(key.line, problem)
        return nodes, matrices

    def _matrix(self, job: Mapping) -> Matrix | None:
        scope, node = self._scope, job.values["matrix"]
        matrix: Matrix | None = scope.within({}).read(_MATRIX, node, "matrix")
        if matrix is None:
            return None
        check_distinct(scope, "matrix", node)
        if (count := matrix.most_jobs - len(matrix.include)) > MAX_JOBS:
            scope.report(node, f"matrix: {count:,} jobs are over the limit of {MAX_JOBS:,}")
            return None
        return matrix

    def _find_late(
        self, entries: Mapping, nodes: dict[str, Mapping], matrices: dict[str, Matrix]
    ) -> None:
        from yurt.config.late import Lateness

        lateness = Lateness(self._scope, nodes, matrices)
        for family in filter(lateness.is_late, matrices):
            node, line = nodes[family], entries.keys[family].line
            job = self._job(self._scope.within(None), family, node, line)
            needs = tuple(dict.fromkeys((*job.needs, *lateness.needed_families(family))))
            after = (*job.control.after, *lateness.needed_families(family, "after"))
            control = replace(job.control, after=tuple(set(after) - set(needs)))
            job = replace(job, needs=needs, control=control, stands_for=family)
            match = partial(self._match, family, node, line)
            axes = matrices[family].axes.values()
            globs = tuple(pattern for axis in axes if axis.is_glob for pattern in axis.patterns)
            self.late[family] = LateMatrix(job, matrices[family].keys, match, globs)

    def _match(self, family: str, node: Mapping, line: int) -> tuple[list[Job], str]:
        reader = JobReader(self._scope.afresh(), self._workers, self._pools, self._shared)
        matrix = reader._matrix(node)
        jobs = list(reader._combine(family, node, line, matrix)) if matrix else []
        reader._scope.faults.raise_if_any()
        assert matrix
        gaps = [axis.gap for axis in matrix.axes.values() if axis.gap]
        for gap in gaps:
            if gap.is_fault:
                raise InputError(gap.late_message)
        return jobs, gaps[0].late_message if gaps else "'exclude' leaves out every combination"

    def _expand(
        self, family: str, node: Mapping, line: int, matrix: Matrix | None
    ) -> Iterator[Job]:
        axes = list(matrix.axes.values()) if matrix and family not in self.late else []
        for axis in axes:
            self.warnings.setdefault(family, []).extend(axis.warnings)
            if axis.gap and family not in self.empty_globs:
                hint = f"; {_MAKE_IT_LATE}" if "needs" in node.values and axis.late is None else ""
                self.empty_globs[family] = axis.gap.line, f"job {family}: {axis.gap.message}{hint}"
        has_jobs = False
        if matrix and family not in self.empty_globs:
            for job in self._combine(family, node, line, matrix):
                has_jobs = True
                yield job
            if not (has_jobs or family in self.late):
                message = f"matrix: 'exclude' leaves out every combination{NEVER_RUNS}"
                self._scope.report(node.values["matrix"], message)
        if not has_jobs:
            # With a faulty matrix, its placeholders are not reported on top of that.
            yield self._job(self._scope.within(None), family, node, line)

    def _combine(self, family: str, node: Mapping, line: int, matrix: Matrix) -> Iterator[Job]:
        varies = mentions(node, "matrix.") or ("worker" in node.values and self._workers_vary)
        keys, template = matrix.keys, None
        names = [variable_for("matrix", key) for key in keys]
        for name, values in matrix.combinations(family):
            if template is None or varies:
                scope = self._scope.within(dict(zip(keys, values, strict=True)))
                template = self._job(scope, family, node, line)
            env = self._env | dict(zip(names, values, strict=True))
            yield replace(template, name=name, env=env)

    def _job(self, scope: Scope, family: str, node: Mapping, line: int) -> Job:
        values, shared = JOB.read(scope, node, f"job {family}"), self._shared.values
        if "run" not in node.values:
            _check_gathering(scope, family, node)
        base = self._base(scope, node, values)
        layers = [*base, Layer(f"job {family}", node, values)]
        worker, sites = combine(scope, layers)
        if worker.nomad:
            self.nomad_obstacles.update(located_obstacles(layers, worker.nomad))
        if "shell" in shared and _takes_shared_shell(values):
            values["shell"] = shared["shell"]
        command = read_command(scope, node, values)
        if "args" in values and most_arguments(command) < max(1, len(values["args"])):
            scope.report(node.values["args"], _ARGS_UNUSED)
        try:
            # Equal workers become one object, which saves memory and questions to the engine.
            worker = self._specs.setdefault(msgspec.msgpack.encode(worker), worker)
        except UnicodeEncodeError:  # The worker holds a file's name that is not UTF-8.
            worker = self._specs.setdefault(ascii(worker).encode(), worker)
        needs = dict.fromkeys(values.get("needs", ()))
        files = split_exclusions(values, "inputs") | split_exclusions(values, "outputs")
        if "excluded_outputs" in files and "outputs" not in files:
            scope.report(node.values["outputs"], _ONLY_EXCLUSIONS)
        return Job(
            name=family,
            family=family,
            command=command,
            worker=worker,
            env=self._env,
            needs=tuple(need for need in needs if need not in self._pools),
            pools=tuple(filter(self._pools.__contains__, needs)),
            optional=optional_in(scope, node, "inputs", "outputs"),
            path=values.get("path", ()) + shared.get("path", ()),
            env_files=shared.get("env_file", ()) + values.get("env_file", ()),
            control=_control(scope, node, values),
            line=line,
            memory_site=sites.get("memory"),
            memory_max_site=sites.get("memory_max"),
            **files,
            **{key: value for key, value in values.items() if key in _TAKEN_AS_READ},
        )

    def _base(self, scope: Scope, node: Mapping, values: dict[str, Any]) -> list[Layer]:
        name = values.get("worker", "")
        if self._workers_vary or not self._layers.get(name):
            self._layers[name] = base_layers(scope, self._workers, node, values)
        layers = self._layers[name]
        return [self._shared, *layers] if "env" in self._shared.values else layers


def _has_matrix(job: Mapping) -> bool:
    if (node := job.values.get("matrix")) is None or is_empty(node):
        return False
    return not isinstance(node, Mapping) or bool(node.values)


def _takes_shared_shell(values: dict[str, Any]) -> bool:
    script = values.get("run")
    return isinstance(script, str) and "shell" not in values and not SHEBANG.match(script)


def _check_gathering(scope: Scope, family: str, node: Mapping) -> None:
    needs = node.values.get("needs")
    has_needs = needs and not is_empty(needs) and getattr(needs, "items", True)
    is_explained = not node.values.keys().isdisjoint(foreign_keys.RUN_KEYS)
    if not (is_explained or (has_needs and node.values.keys() <= GATHERING_KEYS)):
        scope.report(node, f"job {family}: 'run' is missing; add it")


def _control(scope: Scope, node: Mapping, values: dict[str, Any]) -> Control:
    if values.keys().isdisjoint(CONTROL_KEYS):
        return NO_CONTROL
    keys = {key: values[key] for key in CONTROL_KEYS if key in values}
    after = (name for name in keys.get("after", ()) if name not in values.get("needs", ()))
    keys |= {"after": tuple(dict.fromkeys(after)), "when": When(keys.get("when", When.SUCCESS))}
    control = Control(**keys)
    if control.when is When.FAILURE and node.values.keys().isdisjoint(("needs", "after")):
        message = "when: name the jobs whose failure it follows, under 'needs' or 'after'"
        scope.report(node.values["when"], message)
    return control
