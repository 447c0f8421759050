"""Tells a build's owner what yurt knows, inside Jenkins."""

import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from yurt.base.errors import Say
from yurt.ci.jenkins.controller import Controller, JenkinsError, Node, is_build, path_of
from yurt.policy.agents.decide import Item

KEPT = 20
_HEADING = "yurt's placeholder, which never connects. With no node, Jenkins names no labels."


class Notices:
    """A freestyle item has no build to write on, so all is also listed on the placeholder node."""

    def __init__(self, controller: Controller, placeholder: str, say: Say) -> None:
        self._controller, self._placeholder, self._say = controller, placeholder, say
        self._recent = deque[str](maxlen=KEPT)
        self._held: dict[int, str] = {}
        self._shown: str | None = None

    async def tell(self, url: str, text: str) -> None:
        self._say(f"{url}: {text}")
        self._recent.appendleft(f"{path_of(url)}: {text}")
        with suppress(JenkinsError):  # It takes Run/Update, which is optional.
            if is_build(url):
                await self._controller.annotate(url, _plain(f"yurt: {' '.join(text.split())}"))

    async def publish(self, nodes: Mapping[str, Node], held: Mapping[Item, str]) -> None:
        # Once for each kind of reason, though its figures keep changing.
        reasons = {item: why.partition(";")[0] for item, why in held.items()}
        for item, why in reasons.items():
            if self._held.get(item.id) != why:
                self._say(f"{item.url} waits: {why}")
        self._held = {item.id: why for item, why in reasons.items()}
        waiting = [f"{path_of(item.url)} waits: {why}" for item, why in reasons.items()]
        text = _plain("\n".join([_HEADING, *waiting[:KEPT], *self._recent]))
        if self._placeholder not in nodes:
            await self._controller.create_node(self._placeholder, "", text)
        elif text != self._shown:
            await self._controller.configure_node(self._placeholder, description=text)
        self._shown = text


def _plain(text: str) -> str:
    """A description may be shown as HTML, and must fit in XML."""
    return re.sub(r"[^\n -;=?-~\u00a0-\ud7ff]", "?", text)
