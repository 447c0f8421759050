"""What `yurt run --dry-run` prints."""

import shlex
from typing import Any

from yurt.base.units import format_duration, format_size
from yurt.cli import terminal


def print_preview(jobs: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        terminal.print_json({"jobs": jobs})
        return
    for job in jobs:
        memory = format_size(job["memory_bytes"])
        if job["auto"]:
            memory = f"auto, reserving {memory}"
        elif job["memory_bytes"] != job["declared_bytes"]:
            memory += f" (learned; {format_size(job['declared_bytes'])} is declared)"
        facts = {
            "again": job["runs_again_because"],
            "memory": f"{memory}, at most {format_size(job['memory_max_bytes'])}",
            "cpu": f"{job['cpu']:g}" + (f", at most {job['cpu_max']:g}" if job["cpu_max"] else ""),
            "timeout": job["timeout"] and format_duration(job["timeout"]),
            "env": shlex.join(f"{name}={value}" for name, value in job["env"].items()),
            "cgroup_v1_override": ", ".join(map("=".join, job["cgroup_v1_override"].items())),
            **{key: job[key] for key in ("image", "pids_max", "cgroup_v2_override", "retry_rules")},
            **{key: ", ".join(job[key]) for key in ("needs", "after", "pass_env", "constraints")},
            **{key: ", ".join(job[key]) for key in ("env_file", "path", "lock")},
            **{key: job[key] for key in ("dir", "max_parallel")},
            "when": job["when"] != "success" and job["when"],
            "args": shlex.join(job["args"]),
            **{key: job[key] and "true" for key in ("one_per_node", "allow_failure", "cache")},
            **{f"service {name}": _service(spec) for name, spec in job["services"].items()},
            "run": shlex.join(job["command"]).replace("\n", "\n      "),
        }
        if job["late"]:
            after = f"after {', '.join(job['needs'])}" if job["needs"] else "when the run starts"
            facts = {"jobs": f"not known yet: its matrix is matched {after}", **facts}
        if not job["command"]:
            facts = {"needs": facts["needs"], "after": facts["after"], "run": "nothing of its own"}
        terminal.say(job["name"])
        terminal.say(
            terminal.columns([["", key, str(value)] for key, value in facts.items() if value])
        )
        if job["rendered"]:
            terminal.print_json(job["rendered"])


def _service(service: dict[str, Any]) -> str:
    ports = (name + (f" ({port})" if port else "") for name, port in service["ports"].items())
    facts = [
        format_size(service["memory_bytes"]),
        service["cpu"] and f"{service['cpu']:g} CPU",
        service["image"],
        service["ports"] and f"ports {', '.join(ports)}",
        shlex.join(service["command"]).replace("\n", "\n      ") or "its own entry point",
        service["args"] and f"args {shlex.join(service['args'])}",
    ]
    return "; ".join(filter(None, facts))
