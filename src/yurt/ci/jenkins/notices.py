"""Tells a build's owner what yurt knows, inside Jenkins."""

import re
from collections import deque
from collections.abc import Container, Mapping
from contextlib import suppress

from yurt.base.errors import Say
from yurt.ci.jenkins.controller import Controller, JenkinsError, is_build, path_of
from yurt.model.reasons.reason import Reason
from yurt.policy.agents.decide import Item

KEPT = 20
_HEADING = "yurt's placeholder, which never connects. With no node, Jenkins names no labels."


class Notices:
    """A freestyle item has no build to write on, so all is also listed on the placeholder node."""

    def __init__(self, controller: Controller, placeholder: str, say: Say) -> None:
        self._controller, self._placeholder, self._say = controller, placeholder, say
        self._recent = deque[str](maxlen=KEPT)
        self._told: set[tuple[int, str]] = set()
        self._shown: str | None = None

    async def tell(self, url: str, text: str) -> None:
        self._say(f"{url}: {text}")
        self._recent.appendleft(f"{path_of(url)}: {text}")
        with suppress(JenkinsError):  # A description takes Run/Update, which is optional.
            if is_build(url):
                await self._controller.annotate(url, _plain(f"yurt: {' '.join(text.split())}"))

    async def publish(self, nodes: Container[str], held: Mapping[Item, Reason]) -> None:
        """Each wait is told once, and so without the figures that keep changing."""
        waits = {item: reason.brief or reason.text for item, reason in held.items()}
        for item, wait in waits.items():
            if (item.id, wait) not in self._told:
                self._say(f"{item.url} waits: {wait}")
        self._told = {(item.id, wait) for item, wait in waits.items()}
        waiting = [f"{path_of(item.url)} waits: {wait}" for item, wait in waits.items()]
        text = _plain("\n".join([_HEADING, *waiting[:KEPT], *self._recent]))
        if self._placeholder not in nodes:
            await self._controller.create_node(self._placeholder, "", text)
        elif text != self._shown:
            await self._controller.configure_node(self._placeholder, description=text)
        self._shown = text


def _plain(text: str) -> str:
    """A description may be shown as HTML, and must fit in XML."""
    return re.sub(r"[^\n -;=?-~\u00a0-\ud7ff]", "?", text)
