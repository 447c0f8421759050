"""Jenkins' HTTP API."""

import base64
import json
import logging
import os
import re
import ssl
from functools import cache
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import aiohttp
from msgspec import Struct

from yurt.base.errors import InputError, YurtError
from yurt.base.text import refuse_special_files
from yurt.model.agents import Jenkins
from yurt.net.proxies import route_to

_log = logging.getLogger(__name__)

RETIRED = "retired by yurt"
_QUEUE = "items[id,buildable,pending,why,actions[parameters[name]],task[name,url,labelExpression]]"
_PATH = re.compile(r"((?:job/[^/]+/)+)(?:\./)?([^/]+(?:=|%3D)[^/]*/)?(.*)")
_NODES = (
    "computer[displayName,description,offline,temporarilyOffline,idle,offlineCauseReason,"
    "executors[currentExecutable[url]]]"
)


class JenkinsError(YurtError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Node(Struct, frozen=True):
    name: str
    description: str
    connected: bool
    marked_offline: bool
    busy: bool
    build: str | None
    offline_reason: str = ""


@cache
def _take_token(variable: str) -> str:
    """Out of the environment, which workers without an image would inherit."""
    if not (token := os.environ.pop(variable, None)):
        raise InputError(f"${variable} is not set; put the Jenkins user's API token in it")
    return token


def _trusting(ca_file: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    try:
        refuse_special_files(ca_file, may_be_pipe=False)
        context.load_verify_locations(ca_file)
    except OSError as error:
        reason = (
            "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        )
        raise InputError(f"cannot use the ca_file {ca_file}: {reason}") from None
    return context


class Controller:
    def __init__(self, jenkins: Jenkins) -> None:
        self.url = jenkins.url
        self.session_id = self.version = ""
        credentials = f"{jenkins.user}:{_take_token(jenkins.token_env)}"
        login = base64.b64encode(credentials.encode()).decode()
        # The queue gives a pipeline's label only inside a sentence, so its language matters.
        # Sent with each request, since aiohttp shows a session's own headers to the proxy.
        self._headers = {"Authorization": f"Basic {login}", "Accept-Language": "en"}
        self._route = route_to(self.url)
        trust = _trusting(jenkins.ca_file) if jenkins.ca_file else True
        self._http = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(30),
            connector=aiohttp.TCPConnector(limit=20, ssl=trust),
        )

    async def aclose(self) -> None:
        await self._http.close()

    async def queue(self) -> list[dict[str, Any]]:
        return list((await self.get("/queue/api/json", _QUEUE))["items"])

    async def nodes(self) -> dict[str, Node]:
        found = {}
        for each in (await self.get("/computer/api/json", _NODES))["computer"]:
            builds = [
                work["url"]
                for executor in each["executors"]
                if (work := executor.get("currentExecutable")) and work.get("url")
            ]
            name, connected = each["displayName"], not each["offline"]
            # Asked of a deleted node, which has no description, it fills Jenkins' log with errors.
            if (
                each["temporarilyOffline"]
                and "yurt" in f"{name} {each['description']}"
                and each["description"]
            ):
                connected = await self._has_channel(name)
            found[name] = Node(
                name,
                each["description"] or "",
                connected,
                each["temporarilyOffline"],
                not each["idle"],
                next(iter(builds), None),
                each.get("offlineCauseReason") or "",
            )
        return found

    async def _has_channel(self, name: str) -> bool:
        query = {"tree": "absoluteRemotePath"}
        text = await self.request("GET", f"{_node(name)}/api/json", params=query, may_be_gone=True)
        return bool(text and json.loads(text).get("absoluteRemotePath"))

    async def agent_jar(self) -> bytes:
        return await self._exchange("GET", "/jnlpJars/agent.jar")

    async def create_node(self, name: str, label: str, description: str) -> None:
        form = {
            "nodeDescription": description,
            "numExecutors": 1,
            "remoteFS": ".",
            "labelString": label,
            "mode": "EXCLUSIVE",
            "launcher": {"stapler-class": "hudson.slaves.JNLPLauncher"},
            "retentionStrategy": {"stapler-class": "hudson.slaves.RetentionStrategy$Always"},
            "nodeProperties": {"stapler-class-bag": "true"},
        }
        data = {
            "name": name,
            "type": "hudson.slaves.DumbSlave$DescriptorImpl",
            "json": json.dumps(form),
        }
        await self.request("POST", "/computer/doCreateItem", data=data)

    async def configure_node(self, name: str, **elements: str) -> None:
        """Its agent stays connected."""
        # Jenkins declares XML 1.1, which Python's parser refuses.
        config = await self.request("GET", f"{_node(name)}/config.xml")
        root = _parse_xml(config.split("?>", 1)[-1])
        for tag, text in elements.items():
            if (element := root.find(tag)) is None:
                element = ElementTree.SubElement(root, tag)
            element.text = text
        headers = {"Content-Type": "application/xml; charset=UTF-8"}
        await self.request(
            "POST",
            f"{_node(name)}/config.xml",
            data=ElementTree.tostring(root, "utf-8"),
            headers=headers,
        )

    async def secret_of(self, name: str) -> str:
        root = _parse_xml(await self.request("GET", f"{_node(name)}/jenkins-agent.jnlp"))
        if not (secret := root.findtext("application-desc/argument")):
            raise JenkinsError("Jenkins gives no secret for an agent; the user needs Agent/Connect")
        return secret

    async def close_if_idle(self, name: str) -> bool:
        """Let it take no more builds, and say whether it has none."""
        await self.request(
            "POST",
            f"{_node(name)}/changeOfflineCause",
            params={"offlineMessage": RETIRED},
        )
        return bool((await self.get(f"{_node(name)}/api/json", "idle"))["idle"])

    async def reopen(self, name: str) -> None:
        if (await self.get(f"{_node(name)}/api/json", "temporarilyOffline"))["temporarilyOffline"]:
            await self.request("POST", f"{_node(name)}/toggleOffline")

    async def delete_node(self, name: str) -> None:
        await self.request("POST", f"{_node(name)}/doDelete", may_be_gone=True)

    async def cancel(self, item: int) -> None:
        await self.request("POST", "/queue/cancelItem", params={"id": str(item)}, may_be_gone=True)

    async def is_building(self, build: str) -> bool:
        text = await self.request(
            "GET", f"{path_of(build)}api/json", params={"tree": "building"}, may_be_gone=True
        )
        return bool(text and json.loads(text).get("building"))

    async def annotate(self, build: str, note: str) -> None:
        """Add a line to a build's description."""
        before = (await self.get(f"{path_of(build)}api/json", "description"))["description"] or ""
        if note not in before:
            await self.request(
                "POST",
                f"{path_of(build)}submitDescription",
                data={"description": f"{before}\n{note}".strip()},
            )

    async def get(self, path: str, tree: str) -> Any:
        try:
            return json.loads(await self.request("GET", path, params={"tree": tree}))
        except ValueError:
            raise JenkinsError(f"{self.url} does not answer as Jenkins does") from None

    async def request(self, method: str, path: str, **options: Any) -> str:
        return (await self._exchange(method, path, **options)).decode(errors="replace")

    async def _exchange(
        self, method: str, path: str, *, may_be_gone: bool = False, **options: Any
    ) -> bytes:
        headers, route = self._headers | options.pop("headers", {}), self._route
        try:
            # A form answers success with a redirect.
            async with self._http.request(
                method,
                self.url + path,
                allow_redirects=False,
                headers=headers,
                proxy=route.proxy,
                **options,
            ) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            _log.debug("%s %s %s: %s", method, path, route, cause := type(error).__name__)
            if isinstance(error, aiohttp.ClientConnectorCertificateError):
                cause = "its certificate is not trusted; set 'ca_file'"
            raise JenkinsError(
                f"cannot reach Jenkins at {self.url}{route.suffix}: {cause}"
            ) from None
        _log.debug("%s %s %s: %s", method, path, route, reply.status)
        self.session_id = reply.headers.get("X-Jenkins-Session", self.session_id)
        self.version = reply.headers.get("X-Jenkins", self.version)
        if reply.status == 404 and may_be_gone:
            return b""
        if reply.status >= 400:
            hints = {
                401: "the user or the token is wrong",
                403: "a permission is missing; see 'yurt doctor'",
            }
            why = reply.headers.get("X-Error") or hints.get(reply.status) or reply.reason
            raise JenkinsError(
                f"Jenkins answers {reply.status} to {method} {path}{route.suffix}: {why}",
                reply.status,
            )
        return content


def path_of(url: str) -> str:
    """/job/x/7/, whatever Jenkins takes its own address to be."""
    return "/job/" + f"/{url}".partition("/job/")[2].rstrip("/") + "/"


def job_of(url: str) -> str:
    """The path of a build's job, or of its matrix configuration: job/m/label=x."""
    found = _PATH.match(path_of(url)[1:])
    return (found[1] + (found[2] or "")).rstrip("/") if found else ""


def is_build(url: str) -> bool:
    return bool((found := _PATH.match(path_of(url)[1:])) and found[3])


def _node(name: str) -> str:
    return f"/computer/{quote(name, safe='')}"


def _parse_xml(text: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(text.strip())
    except ElementTree.ParseError as error:
        raise JenkinsError(f"Jenkins sent XML that cannot be read: {error}") from None
