"""Tries each thing that yurt asks of Jenkins, on a node made for the purpose."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from yurt.engines.base import Finding
from yurt.errors import InputError
from yurt.jenkins.controller import Controller, JenkinsError
from yurt.spec.agents import Jenkins


async def examine_jenkins(settings: Jenkins) -> list[Finding]:
    try:
        controller = Controller(settings)
    except InputError as error:
        return [Finding("jenkins", False, str(error))]
    async with aclosing(controller):
        try:
            jobs = (await controller.get("/api/json", "jobs[name]"))["jobs"]
        except JenkinsError as error:
            fix = {401: f"check 'user' and ${settings.token_env}", 403: "grant Overall/Read"}
            return [
                Finding("jenkins", False, str(error), fix.get(error.status or 0, "check 'url'"))
            ]
        findings = [Finding("jenkins", True, f"{settings.url}, as {settings.user}")]
        # Without it, queue items are left out in silence.
        seen = "jobs are visible" if jobs else "no job is visible"
        findings.append(Finding("Job/Read", bool(jobs), seen, None if jobs else "grant Job/Read"))
        name = f"yurt-doctor-{secrets.token_hex(6)}"
        trials: dict[str, Callable[[], Awaitable[object]]] = {
            "Agent/Create": lambda: controller.create_node(name, "", "Made by 'yurt doctor'."),
            "Agent/Connect": lambda: controller.secret_of(name),
            "Agent/Configure": lambda: controller.configure_node(name, label=""),
            "Agent/Disconnect": lambda: controller.close_if_idle(name),
            "Agent/Delete": lambda: controller.delete_node(name),
        }
        for permission, trial in trials.items():
            try:
                await trial()
            except JenkinsError as error:
                left = f", and delete the node {name}" if permission == "Agent/Delete" else ""
                findings.append(
                    Finding(
                        permission, False, str(error).partition(";")[0], f"grant {permission}{left}"
                    )
                )
                if permission == "Agent/Create":
                    break
            else:
                findings.append(Finding(permission, True, "works"))
    return findings
