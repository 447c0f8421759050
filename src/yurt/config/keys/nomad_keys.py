"""What is wrong under `nomad:`: keys that Nomad would ignore, and settings that cannot work."""

from collections.abc import Iterable, Iterator
from typing import Any

from yurt.base.faults import Note
from yurt.base.printing import printable
from yurt.config.document.nodes import Mapping, Node, Sequence
from yurt.config.keys.nomad_fields import Field, canonical, fields_of
from yurt.config.keys.words import literal_in
from yurt.config.keys.workers import Layer
from yurt.model.scripts import shell_in

TASK = "job"  # The name of yurt's own task, which is the first.

_KeyPath = tuple[str | int, ...]
_Obstacle = tuple[_KeyPath, str]

_GROUP: _KeyPath = ("TaskGroups", 0)
_TASK: _KeyPath = (*_GROUP, "Tasks", 0)
_HOMES = {
    "job": "directly under 'nomad'",
    "group": "in TaskGroups[0]",
    "task": "in TaskGroups[0].Tasks[0]",
    "resources": "in TaskGroups[0].Tasks[0].Resources",
}
_OURS = {
    "ID": "yurt depends on it",
    "Namespace": "set NOMAD_NAMESPACE",
    "Region": "set NOMAD_REGION",
    "Type": "yurt depends on it",
    "Job": "put its keys directly under 'nomad'",
}
_NEVER_STARTED = {
    "Periodic": "Nomad would not start the job now, so have cron or a timer call 'yurt run'",
    "ParameterizedJob": "Nomad would wait for a dispatch, so pass values with 'vars' or 'args'",
    "Multiregion": "a job runs once, in one region, so set NOMAD_REGION",
}
_IF_NEWER = "If your Nomad knows it, write its value as {literal: ...}"
_USE_RETRY = "yurt starts every attempt itself, so use 'retry'"


def unknown_keys(entries: Iterable[Node]) -> Iterator[Note]:
    """The keys that Nomad would ignore, in these workers, jobs or pools."""
    for entry in entries:
        if isinstance(entry, Mapping) and (node := entry.values.get("nomad")):
            yield from _unknown_keys(node, "job", "")


def obstacle(nomad: dict[str, Any]) -> str | None:
    """The first setting that cannot work, and what to do."""
    return next((f"nomad: {text}" for _, text in _obstacles(canonical(nomad))), None)


def located_obstacles(layers: list[Layer], nomad: dict[str, Any]) -> Iterator[Note]:
    """Every obstacle in `nomad`, which the layers add up to, at the line that last set it."""
    nodes = [layer.node.values["nomad"] for layer in layers if "nomad" in layer.node.values]
    for path, text in _obstacles(canonical(nomad)):
        _, line = max((_find(node, path) for node in reversed(nodes)), key=lambda found: found[0])
        yield line, f"nomad: {text}"


def _find(node: Node, path: _KeyPath) -> tuple[int, int]:
    """How much of the path is there, and the line at which it ends."""
    line = node.line
    for depth, step in enumerate(path):
        if isinstance(step, int) and isinstance(node, Sequence) and step < len(node.items):
            node = node.items[step]
            line = node.line
        elif isinstance(node, Mapping) and (
            keys := [key for key in node.keys if key.lower() == str(step).lower()]
        ):
            line, node = node.keys[keys[-1]].line, node.values[keys[-1]]
        else:
            return depth, line
    return len(path), line


# Unknown keys


def _unknown_keys(node: Node, kind: str, parent: str) -> Iterator[Note]:
    if isinstance(node, Sequence):
        for item in node.items:
            yield from _unknown_keys(item, kind, parent)
    if not isinstance(node, Mapping):
        return
    for key, value in node.values.items():
        if literal_in(value):
            continue
        if not (field := fields_of(kind).get(key.lower())):
            field = _respelling(key, kind)
            hint = f"did you mean '{field.name}'?" if field else _hint(key, kind)
            where = f" in {parent}" if parent else ""
            text = f"nomad: Nomad would ignore the unknown key '{printable(key)}'{where}; {hint}"
            yield node.keys[key].line, f"{text} {_IF_NEWER}"
        if field and field.holds:
            named = value.values if field.is_map and isinstance(value, Mapping) else {key: value}
            for inner in named.values():
                yield from _unknown_keys(inner, field.holds, field.name)


def _respelling(key: str, kind: str) -> Field | None:
    """The field that the key names in snake case, in the singular, or as HCL does."""
    word = _squeezed(key)
    for field in fields_of(kind).values():
        if field.name.lower() in (word, f"{word}s") or _squeezed(field.hcl_name) == word != "":
            return field
    return None


def _squeezed(key: str) -> str:
    return key.lower().replace("_", "").replace("-", "")


def _hint(key: str, kind: str) -> str:
    import difflib

    fields = fields_of(kind)
    for other, home in _HOMES.items():
        if kind in _HOMES and (field := _respelling(key, other)):
            return f"put '{field.name}' {home}."
    if nearest := difflib.get_close_matches(_squeezed(key), fields, n=1, cutoff=0.7):
        return f"did you mean '{fields[nearest[0]].name}'?"
    return "see the JSON job specification of Nomad's API."


# Obstacles


def _obstacles(job: dict[str, Any]) -> Iterator[_Obstacle]:
    for key, fix in _OURS.items():
        if key in job:
            yield (key,), f"'{key}' cannot be set; {fix}"
    for key, fix in _NEVER_STARTED.items():
        if job.get(key) is not None:  # Even with Enabled: false.
            yield (key,), f"'{key}' cannot be set; {fix}"
    if not isinstance(job.get("Datacenters"), list | None):
        yield ("Datacenters",), "'Datacenters' must be a list, like [dc1]"
    if not isinstance(job.get("Priority"), int | None):
        yield ("Priority",), "'Priority' must be a number, like 70"
    if job.get("Stop") is True:
        yield ("Stop",), "'Stop' cannot be set; the job would never start, so remove it"
    if not _is_list_of_objects(groups := job.get("TaskGroups", [])):
        yield ("TaskGroups",), "'TaskGroups' must be a list of objects, like [{Tasks: [...]}]"
    elif groups:
        yield from _group_obstacles(groups[0])
        if len(groups) > 1:
            fix = "add a sidecar to the first group's 'Tasks', or write another job"
            yield ("TaskGroups", 1), f"there cannot be a second task group; {fix}"


def _group_obstacles(group: dict[str, Any]) -> Iterator[_Obstacle]:
    if group.get("Count") not in (1, None):
        fix = "use 'matrix' for more jobs, or a pool's 'count'"
        yield (*_GROUP, "Count"), f"a group's 'Count' must be 1; {fix}"
    reschedule = group.get("ReschedulePolicy", {})
    for path in _departures(reschedule, {"Attempts": 0, "Unlimited": False}):
        text = f"'ReschedulePolicy' cannot allow reschedules; {_USE_RETRY}"
        yield (*_GROUP, "ReschedulePolicy", *path), text
    if not _is_list_of_objects(tasks := group.get("Tasks", [])):
        yield (*_GROUP, "Tasks"), "'Tasks' must be a list of objects, like [{Config: {...}}]"
        return
    task = tasks[0] if tasks else {}
    yield from _restart_obstacles(group, task)
    yield from _task_obstacles(task)


def _restart_obstacles(group: dict[str, Any], task: dict[str, Any]) -> Iterator[_Obstacle]:
    """Sidecars may restart. Each key of the first task's policy wins over the group's."""
    never = {"Attempts": 0, "Mode": "fail"}
    own = task.get("RestartPolicy")
    decided = {key for key in never if isinstance(own, dict) and own.get(key) is not None}
    for base, policy, keys in (
        (_GROUP, group.get("RestartPolicy", {}), never.keys() - decided),
        (_TASK, own, decided),
    ):
        for path in _departures(policy, {key: never[key] for key in never if key in keys}):
            fix = f"{_USE_RETRY}, and give a sidecar a policy of its own"
            yield (*base, "RestartPolicy", *path), f"'RestartPolicy' cannot allow restarts; {fix}"


def _departures(policy: Any, required: dict[str, Any]) -> list[_KeyPath]:
    """The first key that differs from yurt's. With null, Nomad's default applies, and retries."""
    if not isinstance(policy, dict):
        return [()] if "Attempts" in required else []
    # Only the default of Attempts differs from what is required.
    given = {key: value for key, value in policy.items() if value is not None or key == "Attempts"}
    differing = [key for key, value in required.items() if given.get(key, value) != value]
    return [(key,) for key in differing[:1]]


def _task_obstacles(task: dict[str, Any]) -> Iterator[_Obstacle]:
    after_ours = "to add a task, put it second: Tasks: [{}, {Name: ...}]"
    if task.get("Name", TASK) != TASK:
        yield (*_TASK, "Name"), f"the first task is yurt's, and cannot be renamed; {after_ours}"
    elif not isinstance(config := task.get("Config", {}), dict):
        yield (*_TASK, "Config"), "'Config' must be an object, like {network_mode: host}"
    else:
        for key in ("command", "args", "entrypoint"):
            if key in config and not (key == "entrypoint" and _ends_in_a_shell(config[key])):
                text = f"the first task is yurt's, and its '{key}' cannot be set"
                yield (*_TASK, "Config", key), f"{text}; use 'run', or {after_ours}"


def _ends_in_a_shell(words: Any) -> bool:
    """Such an entrypoint, as in [tini, --, /bin/sh], still runs yurt's arguments."""
    return isinstance(words, list) and bool(words) and bool(shell_in([str(words[-1])]))


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
