"""A stand-in for a Jenkins controller, strict about methods, crumbs, statuses and the queue's words.

Run as `python -m tests.rigs.jenkins PORT`. It knows freestyle jobs with one shell step, and pipelines
with one node and one sh. Its agent.jar is a shell script, for a `java` that hands it to sh. Routes that
begin with /_ are its own.
"""

import asyncio
import base64
import hashlib
import itertools
import json
import re
import sys
import uuid
from dataclasses import dataclass, field
from xml.etree import ElementTree

from aiohttp import web

USER, TOKEN, PASSWORD = "yurt", "11apitoken0123456789", "password"
JAVA = '#!/bin/sh\nwhile [ "$1" != -jar ]; do shift; done; shift; exec sh "$@"\n'
AGENT = r"""
while [ $# != 0 ]; do
    case $1 in -url) url=$2 ;; -name) name=$2 ;; -secret) read -r secret <"${2#@}" ;; esac
    shift
done
get() { busybox wget -qO- "$@"; }
proof=$(printf %s "$secret" | busybox sha256sum | busybox cut -c1-64)
while :; do
    get "${url}_channel/$name?proof=$proof" | while read -r step script; do
        ( output=$(echo "$script" | busybox base64 -d | sh -e 2>&1 </dev/stdin); status=$?
          # As a real agent takes a moment to report.
          sleep 1
          until get --post-data="x$output" "${url}_result/$step?status=$status"; do sleep 0.2; done ) &
    done
    sleep 0.2
done
"""
_PIPELINE = re.compile(r"(?:retry\(count: (\d+).*?)?node\('(.*?)'\) \{ sh '''(.*?)'''", re.DOTALL)


@dataclass
class Node:
    name: str
    label: str
    description: str
    channel: asyncio.Queue | None = None
    marked_offline: bool = False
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
    item: int = field(default_factory=itertools.count(1).__next__)

    @property
    def url(self):
        return f"job/{self.job['name']}/{self.number}/"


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
                node.build = build
                self.number(build)
                if not build.step:
                    build.step = uuid.uuid4().hex
                    node.channel.put_nowait(
                        f"{build.step} {base64.b64encode(build.job['script'].encode()).decode()}\n"
                    )

    def lose(self, build, result):
        """Its agent is gone, or its item was cancelled."""
        build.step = None
        if build.tries < build.job["attempts"]:
            build.tries += 1
            self.enqueue(build, build.job["label"])
        else:
            build.result = result

    def disconnect(self, node):
        if node.channel:
            node.channel.put_nowait(None)
        build, node.build, node.channel = node.build, None, None
        if build:
            self.lose(build, "FAILURE")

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
            "url": f"{self.url}job/{job['name']}/",
            "labelExpression": job["label"],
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
            "task": task,
        }

    def node_json(self, node):
        work = node.build and {"url": self.url + node.build.url, "number": node.build.number}
        return {
            "_class": "hudson.slaves.SlaveComputer",
            "displayName": node.name,
            "description": node.description,
            "offline": not node.channel or node.marked_offline,
            "temporarilyOffline": node.marked_offline,
            "idle": not node.build,
            "absoluteRemotePath": node.channel and "/agent",
            "executors": [{"currentExecutable": work}],
            "assignedLabels": [{"name": each} for each in (node.name, *node.label.split())],
        }

    # HTTP

    async def answer(self, request):
        path = request.path.strip("/").split("/")
        if self.is_down and path[0] != "_admin":
            raise web.HTTPServiceUnavailable
        if path[0].startswith("_") or path[0] == "jnlpJars":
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
        reply.headers.update({"X-Jenkins": "2.579", "X-Jenkins-Session": self.session})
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
                self.lose(
                    self.queue.pop(int(form["id"]), None) or refuse(web.HTTPNotFound), "ABORTED"
                )
                return web.Response(status=204)
            case ["computer", "api", "json"]:
                return {
                    "_class": "hudson.model.ComputerSet",
                    "computer": [self.node_json(node) for node in self.nodes.values()],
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
            case ["doDelete"]:
                post("Agent/Delete")
                self.disconnect(self.nodes.pop(node.name))
            case _:
                raise web.HTTPNotFound
        return self.done(where="computer/api/json")

    def create_job(self, name, xml):
        root = ElementTree.fromstring(xml)
        if pipeline := _PIPELINE.search(root.findtext("definition/script", "")):
            attempts, label, script = pipeline.groups()
        else:
            attempts, label, script = 1, root.findtext("assignedNode"), root.findtext(".//command")
        self.jobs[name] = {
            "name": name,
            "pipeline": bool(pipeline),
            "attempts": int(attempts or 1),
            "label": label,
            "script": script,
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
        match path:
            case ["api", "json"]:
                return self.job_json(job)
            case ["build"]:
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
                return web.Response(text=AGENT)
            case ["_channel", name] if (
                name in self.nodes
                and request.query["proof"] == hashlib.sha256(secret_of(name).encode()).hexdigest()
            ):
                return await self.hold_channel(request, self.nodes[name])
            case ["_result", step]:
                if any(build.step == step for build in (*self.queue.values(), *self.resuming)):
                    raise web.HTTPServiceUnavailable
                for node in self.nodes.values():
                    if (build := node.build) and build.step == step:
                        build.console += (await request.text())[1:] + "\n"
                        build.result, node.build = (
                            "SUCCESS" if request.query["status"] == "0" else "FAILURE",
                            None,
                        )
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
