"""Tries each thing that yurt asks of Jenkins, on a node made for the purpose, and then an agent."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from yurt.base.errors import InputError
from yurt.ci.jenkins.controller import Controller, JenkinsError
from yurt.ci.jenkins.trial import Trial, label_to_try
from yurt.config.project import Project
from yurt.engines.choose import connected
from yurt.model.agents import Jenkins
from yurt.model.starting import EngineOptions, Finding
from yurt.pools.controller import PoolController
from yurt.store.store import Store


async def examine_jenkins(
    store: Store, project: Project, options: EngineOptions, image: str | None
) -> tuple[list[Finding], bool]:
    """Give the findings, and whether Jenkins can be served."""
    assert project.jenkins
    findings = await _try_permissions(project.jenkins)
    if not all(finding.ok for finding in findings):
        return findings, False
    if not (label := label_to_try(project.jenkins, image)):
        fix = "name an image that builds use, with --image"
        return [*findings, Finding("agent", False, "none was tried", fix)], True
    async with (
        connected(options, lambda _: None) as engine,
        aclosing(Controller(project.jenkins)) as controller,
    ):
        pools = PoolController(store, engine, project, lambda _: None)
        agent = await Trial(pools, controller).run(label)
    return [*findings, agent], agent.ok


async def _try_permissions(settings: Jenkins) -> list[Finding]:
    try:
        controller = Controller(settings)
    except InputError as error:
        return [Finding("jenkins", False, str(error))]
    async with aclosing(controller):
        try:
            jobs = (await controller.get("/api/json", "jobs[name]"))["jobs"]
        except JenkinsError as error:
            fixes = {401: f"check 'user' and ${settings.token_env}", 403: "grant Overall/Read"}
            fix = fixes.get(error.status or 0, "check 'url'")
            return [Finding("jenkins", False, str(error), fix)]
        findings = [Finding("jenkins", True, f"{settings.url}, as {settings.user}")]
        # Without Job/Read, queue items are left out in silence.
        seen = "jobs are visible" if jobs else "no job is visible; if there are some, grant it"
        findings.append(Finding("Job/Read", True, seen))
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
                fix = f"grant {permission}{left}"
                findings.append(Finding(permission, False, error.problem, fix))
                if permission == "Agent/Create":
                    break
            else:
                findings.append(Finding(permission, True, "works"))
    return findings
