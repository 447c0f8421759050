"""Checks the names under `needs` and `after`: each is known, and they form no cycle."""

import graphlib
from collections.abc import Callable, Collection

from msgspec.structs import replace

from yurt.base.errors import suggest
from yurt.base.faults import Faults
from yurt.config.document.nodes import Mapping, as_mapping
from yurt.config.names import family_among, job_name, members_by_name, named, pairs_in
from yurt.config.project import LateMatrix
from yurt.model.jobs import Job, is_in_order


def check_needs(
    faults: Faults,
    jobs: dict[str, Job],
    entries: Mapping,
    pools: Mapping,
    empty: Collection[str],
    late: dict[str, LateMatrix],
) -> None:
    """Report faults, and replace each slice by its jobs, unless its matrix is late."""
    if not late and is_in_order(jobs.values()):
        return
    members = members_by_name(jobs.values())

    def line_of(name: str, key: str = "needs") -> int:
        entry = entries.values[members[name][0].family]
        values = as_mapping(entry).values
        return values.get(key, values.get("after", entry)).line

    def resolved(job: Job, key: str, names: tuple[str, ...]) -> tuple[str, ...]:
        found = []
        for name in (job_name(members, typed) for typed in names):
            family = None if name in members else family_among(late, name)
            is_late_slice = family and set() < pairs_in(name).keys() <= set(late[family].keys)
            is_declared = name in members or name in entries.values
            if is_declared or is_late_slice or family_among(empty, name):
                found.append(name)
            elif in_slice := named(members, name):
                found += [member.name for member in in_slice]
            else:
                known = [*(pools.values if key == "needs" else ()), *members]
                problem = f"{key}: unknown job '{name}'; {suggest(name, known)}"
                faults.add(line_of(job.name, key), problem)
        return tuple(dict.fromkeys(found))

    def checked(job: Job) -> Job:
        if all(map(members.__contains__, job.waits_for)):
            return job
        needs = resolved(job, "needs", job.needs)
        after = (name for name in resolved(job, "after", job.control.after) if name not in needs)
        return replace(job, needs=needs, control=replace(job.control, after=tuple(after)))

    jobs |= {name: checked(job) for name, job in jobs.items()}
    for family, matrix in late.items():
        late[family] = replace(matrix, placeholder=checked(matrix.placeholder))
    edges: dict[str, list[str]] = {}
    for job in (*jobs.values(), *(matrix.placeholder for matrix in late.values())):
        earlier = (name if name in members else family_among(late, name) for name in job.waits_for)
        edges.setdefault(job.name, []).extend(filter(None, earlier))
        if job.family != job.name:
            edges.setdefault(job.family, []).append(job.name)
    report_cycles(faults, edges, line_of)


def report_cycles(faults: Faults, edges: dict[str, list[str]], line: Callable[[str], int]) -> None:
    for _ in range(10):
        try:
            graphlib.TopologicalSorter(edges).prepare()
            return
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
        shown = cycle if len(cycle) < 12 else [*cycle[:5], "...", *cycle[-5:]]
        message = f"needs: a cycle, {' -> '.join(shown)}; remove one of these links"
        faults.add(line(cycle[0]), message)
        edges.update({name: [] for name in cycle})
