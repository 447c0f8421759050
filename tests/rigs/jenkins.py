"""A stand-in for a Jenkins controller, strict about methods, crumbs, statuses and the queue's words.

Run as `python -m tests.rigs.jenkins PORT`. It knows freestyle and matrix jobs with one shell step, and
pipelines with one node and one sh. Those that use yurtNode are run by Groovy (pipelines.groovy). Routes
that begin with /_ are its own.
"""

import asyncio
import base64
import hashlib
import itertools
import json
import re
import ssl
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from aiohttp import web

from tests.rigs.jenkins_agents import AGENT, GROOVY

USER, TOKEN, PASSWORD = "yurt", "11apitoken0123456789", "password"
POLL_SECONDS = 0.25  # Of a sh step that prints.
_LABEL_PARAMETER = {
    "_class": "org.jvnet.jenkins.plugins.nodelabelparameter.LabelParameterValue",
    "name": "where",
}
_PIPELINE = re.compile(r"(?:retry\(count: (\d+).*?)?node\('(.*?)'\) \{ sh '''(.*?)'''", re.DOTALL)


@dataclass
class Node:
    name: str
    label: str
    description: str
    channel: asyncio.Queue | None = None
    marked_offline: bool = False
    offline_reason: str = ""
    build: object = None

    def matches(self, label):
        return label == self.name or label in self.label.split()


@dataclass
class Build:
    job: dict
    number: int | None = None
    label: str = ""
    tries: int = 1
    step: str | None = None
    result: str | None = None
    console: str = ""
    description: str | None = None
    node: Node | None = None
    waiter: asyncio.Future | None = None  # Groovy's step.
    item: int = field(default_factory=itertools.count(1).__next__)

    @property
    def url(self):
        return f"{self.job['path']}{self.number}/"

    def answer(self, text):
        if not self.waiter.done():
            self.waiter.set_result(text)


def quoted(text):
    return f"\u2018{text}\u2019"


def refuse(kind, message=""):
    raise kind(headers={"X-Error": message} if message else {})


class Controller:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/"
        self.jobs, self.nodes, self.queue = {}, {}, {}
        self.ids, self.session = itertools.count(1000), uuid.uuid4().hex
        self.denied, self.is_down, self.resuming, self.created = set(), False, [], 0
        self.deleted, self.driven, self.groovy, self.logged_errors = {}, {}, None, 0
        self.settings = {"version": "2.579", "jar": None, "login": 200, "websocket": True}
        self.settings |= {"lost_seconds": 300, "disk_is_full": False}

    # The queue

    def why(self, build):
        matching = [node for node in self.nodes.values() if node.matches(build.label)]
        online = [node for node in matching if node.channel and not node.marked_offline]
        if not self.nodes:
            return "Waiting for next available executor"
        if not matching:
            return f"There are no nodes with the label {quoted(build.label)}"
        if not online:
            return (
                f"{quoted(matching[0].name)} is offline"
                if len(matching) == 1
                else f"All nodes of label {quoted(build.label)} are offline"
            )
        return f"Waiting for next available executor on {quoted(matching[0].name if len(matching) == 1 else build.label)}"

    def enqueue(self, build, label):
        build.label, build.item = label, next(self.ids)
        self.queue[build.item] = build

    def number(self, build):
        if build.number is None:
            build.job["builds"].append(build)
            build.number = len(build.job["builds"])

    def maintain(self):
        for build in list(self.queue.values()):
            free = (
                node
                for node in self.nodes.values()
                if node.channel and not (node.marked_offline or node.build)
            )
            if node := next((node for node in free if node.matches(build.label)), None):
                del self.queue[build.item]
                node.build, build.node = build, node
                self.number(build)
                if build.job["script"] is None:
                    build.answer("")
                elif not build.step:
                    self.send(build, build.job["script"])

    def send(self, build, script):
        build.step = uuid.uuid4().hex
        if channel := build.node.channel:
            channel.put_nowait(f"{build.step} {base64.b64encode(script.encode()).decode()}\n")

    def leave(self, build):
        if node := build.node:
            node.build = build.node = None
            self.deleted.pop(node.name, None)

    def lose(self, build, result):
        """Its agent is gone, or its item was cancelled. agent() retries both."""
        build.step = None
        if build.job["script"] is None:
            build.answer("!interrupted")
            return
        self.leave(build)
        if build.tries < build.job["attempts"]:
            build.tries += 1
            self.enqueue(build, build.job["label"])
        else:
            build.result = result

    def disconnect(self, node):
        if node.channel:
            node.channel.put_nowait(None)
        node.channel = None
        if (build := node.build) and not build.job["pipeline"]:
            self.lose(build, "FAILURE")
        elif build and (step := build.step):
            # It keeps its executor meanwhile, even if the node is deleted.
            asyncio.get_running_loop().call_later(
                self.settings["lost_seconds"],
                lambda: build.step == step and self.lose(build, "ABORTED"),
            )

    async def take_result(self, step, status, output):
        for node in list(self.nodes.values()):
            if (build := node.build) and build.step == step:
                if build.job["pipeline"]:
                    await asyncio.sleep(POLL_SECONDS - time.monotonic() % POLL_SECONDS)
                if not node.channel:
                    return
                build.console, build.step = f"{build.console}{output}\n", None
                if build.job["script"] is None:
                    build.answer(status)
                else:
                    build.result = "SUCCESS" if status == "0" else "FAILURE"
                    self.leave(build)

    def run_in_groovy(self, build):
        if not self.groovy:
            runner = Path(__file__).with_name("pipelines.groovy")
            self.groovy = subprocess.Popen([*GROOVY, runner, self.url], stdin=subprocess.PIPE)
        self.driven[key := uuid.uuid4().hex] = build
        self.groovy.stdin.write(
            b"%b %b\n" % (key.encode(), base64.b64encode(build.job["source"].encode()))
        )
        self.groovy.stdin.flush()

    async def pipeline_step(self, build, step, text):
        build.waiter = asyncio.get_running_loop().create_future()
        match step:
            case "sh" | "probe" if not build.node.channel:
                return "!offline"
            case "sh":
                self.send(build, text)
                return await build.waiter
            case "node":
                self.enqueue(build, text)
                self.maintain()
                return await build.waiter
            case "leave":
                self.leave(build)
            case "description":
                return build.description or ""
            case "end":
                build.result, _, message = text.partition(" ")
                build.console += message
        return ""

    def item_json(self, build, language):
        job, why = (
            build.job,
            self.why(build)
            if language.startswith("en")
            else "Warte auf den nächsten freien Build-Prozessor",
        )
        task = {
            "_class": "hudson.model.FreeStyleProject",
            "name": job["name"],
            "url": self.url + job["path"],
            "labelExpression": job["expression"],
        }
        if job["pipeline"]:
            task = {
                "_class": "org.jenkinsci.plugins.workflow.support.steps.ExecutorStepExecution$PlaceholderTask",
                "name": f"part of {job['name']}",
                "url": build.url,
            }
        return {
            "_class": "hudson.model.Queue$BuildableItem",
            "id": build.item,
            "url": f"queue/item/{build.item}/",
            "buildable": True,
            "pending": False,
            "why": why,
            "actions": [{"parameters": [_LABEL_PARAMETER]} if job["has_parameter"] else {}],
            "task": task,
        }

    def node_json(self, node):
        work = node.build and {"url": self.url + node.build.url, "number": node.build.number}
        return {
            "_class": "hudson.slaves.SlaveComputer",
            "displayName": node.name,
            "description": None if node.name in self.deleted else node.description,
            "offlineCauseReason": node.offline_reason if node.marked_offline else "",
            "offline": not node.channel or node.marked_offline,
            "temporarilyOffline": node.marked_offline,
            "idle": not node.build,
            "absoluteRemotePath": "/agent"
            if node.channel and "Agent/Connect" not in self.denied
            else None,
            "executors": [{"currentExecutable": work}],
            "assignedLabels": [{"name": each} for each in (node.name, *node.label.split())],
        }

    # HTTP

    async def answer(self, request):
        path = request.path.strip("/").split("/")
        if self.is_down and path[0] != "_admin":
            raise web.HTTPServiceUnavailable
        if path[0].startswith("_") or path[0] in ("jnlpJars", "login", "wsagents"):
            return await self.own_route(request, path)
        login = base64.b64decode(request.headers.get("Authorization", " ").split(" ")[1]).decode()
        if login not in (f"{USER}:{TOKEN}", f"{USER}:{PASSWORD}"):
            refuse(web.HTTPUnauthorized if login else web.HTTPForbidden)
        if (
            request.method == "POST"
            and login.endswith(PASSWORD)
            and (request.headers.get("Jenkins-Crumb"), request.cookies.get("JSESSIONID"))
            != ("crumb", self.session)
        ):
            refuse(web.HTTPForbidden, "No valid crumb was included in the request")
        self.allow("Overall/Read")
        found = await self.route(request, path, {**request.query, **await request.post()})
        self.maintain()
        reply = found if isinstance(found, web.Response) else web.json_response(found)
        reply.headers.update(
            {"X-Jenkins": self.settings["version"], "X-Jenkins-Session": self.session}
        )
        if path[0] == "crumbIssuer":
            reply.set_cookie("JSESSIONID", self.session)
        return reply

    def allow(self, permission):
        if permission in self.denied:
            refuse(web.HTTPForbidden)

    def done(self, status=302, where=""):
        return web.Response(status=status, headers={"Location": self.url + where})

    async def route(self, request, path, form):
        def post(permission=None):
            if request.method != "POST":
                raise web.HTTPMethodNotAllowed(request.method, ["POST"])
            self.allow(permission)

        match path:
            case [""] | ["api", "json"]:
                jobs = (
                    []
                    if "Job/Read" in self.denied
                    else [self.job_json(job) for job in self.jobs.values()]
                )
                return {"_class": "hudson.model.Hudson", "jobs": jobs}
            case ["crumbIssuer", "api", "json"]:
                return {"crumb": "crumb", "crumbRequestField": "Jenkins-Crumb"}
            case ["createItem"]:
                post()
                self.create_job(form["name"], await request.text())
                return self.done(200)
            case ["queue", "api", "json"]:
                builds = [] if "Job/Read" in self.denied else self.queue.values()
                return {
                    "_class": "hudson.model.Queue",
                    "items": [
                        self.item_json(build, request.headers.get("Accept-Language", "de"))
                        for build in builds
                    ],
                }
            case ["queue", "item", item, "api", "json"] if int(item) in self.queue:
                return self.item_json(self.queue[int(item)], "en")
            case ["queue", "cancelItem"]:
                post()
                if "Job/Cancel" in self.denied:
                    raise web.HTTPUnprocessableEntity
                self.lose(
                    self.queue.pop(int(form["id"]), None) or refuse(web.HTTPNotFound), "ABORTED"
                )
                return web.Response(status=204)
            case ["computer", "api", "json"]:
                if "absoluteRemotePath" in form.get("tree", ""):
                    self.logged_errors += len(self.deleted)
                return {
                    "_class": "hudson.model.ComputerSet",
                    "computer": list(map(self.node_json, (self.nodes | self.deleted).values())),
                }
            case ["computer", "doCreateItem"]:
                post("Agent/Create")
                self.create_node(form["name"], form["type"], json.loads(form["json"]))
                return self.done(where="computer/api/json")
            case ["computer", name, *rest] if name in self.nodes:
                return await self.node_route(request, self.nodes[name], rest, post)
            case ["job", name, *rest] if name in self.jobs:
                return self.job_route(self.jobs[name], rest, form, post)
        raise web.HTTPNotFound

    def create_node(self, name, kind, form):
        if (
            re.search(r"[?*/\\%!@#$^&|<>\[\]:;]|\.$", name)
            or name in self.nodes
            or kind != "hudson.slaves.DumbSlave$DescriptorImpl"
        ):
            refuse(web.HTTPBadRequest, f"Agent called '{name}' already exists, or is no good name")
        self.nodes[name] = Node(name, form["labelString"] or "", form["nodeDescription"] or "")
        self.created += 1

    async def node_route(self, request, node, path, post):
        match path:
            case ["api", "json"]:
                return self.node_json(node)
            case ["jenkins-agent.jnlp"]:
                self.allow("Agent/Connect")
                return web.Response(
                    text=f"<jnlp><application-desc><argument>{secret_of(node.name)}</argument></application-desc></jnlp>"
                )
            case ["config.xml"] if request.method == "GET":
                self.allow("Agent/Configure")
                root = ElementTree.Element("slave")
                for tag in ("name", "description", "label"):
                    ElementTree.SubElement(root, tag).text = getattr(node, tag)
                return web.Response(
                    text='<?xml version="1.1" encoding="UTF-8"?>\n'
                    + ElementTree.tostring(root, "unicode")
                )
            case ["config.xml"]:
                post("Agent/Configure")
                root = ElementTree.fromstring(await request.read())
                node.label, node.description = root.findtext("label"), root.findtext("description")
                return self.done(200)
            case ["changeOfflineCause" | "toggleOffline" as action]:
                post("Agent/Disconnect")
                node.marked_offline = action == "changeOfflineCause" or not node.marked_offline
                node.offline_reason = request.query.get("offlineMessage", "")
            case ["doDelete"]:
                post("Agent/Delete")
                self.disconnect(self.nodes.pop(node.name))
                self.deleted |= {node.name: node} if node.build else {}
            case _:
                raise web.HTTPNotFound
        return self.done(where="computer/api/json")

    def create_job(self, name, xml):
        root, attempts, script = ElementTree.fromstring(xml), 1, None
        source, label = root.findtext("definition/script"), root.findtext("assignedNode")
        if source is None:
            script = root.findtext(".//command")
        elif "yurtNode" not in source:
            attempts, label, script = _PIPELINE.search(source).groups()
        if axis := root.findtext("axes//values/string"):
            assert "," not in axis
        parameter = root.findtext(".//defaultValue")
        self.jobs[name] = {
            "name": name,
            "path": f"job/{name}/label={axis}/" if axis else f"job/{name}/",
            "pipeline": source is not None,
            "attempts": int(attempts or 1),
            "label": parameter or axis or label,
            "expression": label,
            "has_parameter": bool(parameter),
            "script": script,
            "source": source,
            "builds": [],
        }

    def job_json(self, job):
        kind = (
            "org.jenkinsci.plugins.workflow.job.WorkflowJob"
            if job["pipeline"]
            else "hudson.model.FreeStyleProject"
        )
        return {
            "_class": kind,
            "name": job["name"],
            "fullName": job["name"],
            "url": f"{self.url}job/{job['name']}/",
            "color": "blue",
        }

    def job_route(self, job, path, form, post):
        match [each for each in path if not each.startswith("label=")]:
            case ["api", "json"]:
                return self.job_json(job)
            case ["build"] if job["script"] is None:
                post()
                self.number(build := Build(job))
                self.run_in_groovy(build)
                return self.done(201)
            case ["build" | "buildWithParameters"]:
                post()
                self.enqueue(build := Build(job), job["label"])
                if job["pipeline"]:
                    self.number(build)
                return self.done(201, f"queue/item/{build.item}/")
            case [number, *rest] if number.isdigit() and 0 < int(number) <= len(job["builds"]):
                build = job["builds"][int(number) - 1]
                if rest == ["api", "json"]:
                    return {
                        "number": build.number,
                        "building": not build.result,
                        "result": build.result,
                        "description": build.description,
                    }
                if rest == ["consoleText"]:
                    return web.Response(text=build.console)
                if rest == ["submitDescription"]:
                    post("Run/Update")
                    build.description = form["description"]
                    return self.done()
        raise web.HTTPNotFound

    async def own_route(self, request, path):
        match path:
            case ["jnlpJars", "agent.jar"]:
                jar = self.settings["jar"]
                return web.Response(body=Path(jar).read_bytes() if jar else AGENT.encode())
            case ["login"]:
                return web.Response(status=self.settings["login"])
            case ["wsagents"]:
                is_let_through = "Upgrade" in request.headers and self.settings["websocket"]
                return web.Response(status=200 if is_let_through else 400)
            case ["_step", key, step]:
                text = (await request.text())[1:]
                return web.Response(text=await self.pipeline_step(self.driven[key], step, text))
            case ["_channel", name] if (
                name in self.nodes
                and request.query["proof"] == hashlib.sha256(secret_of(name).encode()).hexdigest()
            ):
                return await self.hold_channel(request, self.nodes[name])
            case ["_result", step]:
                if any(build.step == step for build in (*self.queue.values(), *self.resuming)):
                    raise web.HTTPServiceUnavailable
                await self.take_result(step, request.query["status"], (await request.text())[1:])
            case ["_admin", "set"]:
                self.settings |= await request.json()
            case ["_admin", "errors"]:
                return web.json_response(self.logged_errors)
            case ["_admin", "tls"]:
                context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
                context.load_cert_chain(*await request.json())
                await (
                    runner := web.ServerRunner(web.Server(self.answer, handler_cancellation=True))
                ).setup()
                await web.TCPSite(runner, "127.0.0.1", 8443, ssl_context=context).start()
            case ["_admin", "deny"]:
                self.denied = set(await request.json())
            case ["_admin", "created"]:
                return web.json_response(self.created)
            case ["_admin", "stop"]:
                self.is_down = True
                for node in self.nodes.values():
                    if build := node.build:
                        build.label, node.build = node.name, None
                        self.resuming.append(build)
                    self.disconnect(node)
            case ["_admin", "start"]:
                self.is_down, self.session = False, uuid.uuid4().hex
            case ["_admin", "resume"]:
                while self.resuming:
                    self.enqueue(build := self.resuming.pop(), build.label)
            case _:
                raise web.HTTPNotFound
        self.maintain()
        return web.Response()

    async def hold_channel(self, request, node):
        reply, channel = web.StreamResponse(), asyncio.Queue()
        await reply.prepare(request)
        node.channel = channel
        if self.settings["disk_is_full"]:
            node.marked_offline, node.offline_reason = (
                True,
                "Disk space is below threshold of 1.00 GiB",
            )
        self.maintain()
        try:
            while line := await channel.get():
                await reply.write(line.encode())
        finally:
            if node.channel is channel:
                self.disconnect(node)
        return reply


def secret_of(name):
    return "5ec2e7" + hashlib.sha256(name.encode()).hexdigest()


if __name__ == "__main__":
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", Controller(int(sys.argv[1])).answer)
    web.run_app(
        app,
        host="127.0.0.1",
        port=int(sys.argv[1]),
        print=None,
        access_log=None,
        handler_cancellation=True,
    )
