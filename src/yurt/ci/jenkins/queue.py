"""Finds each queue item's label. For a pipeline or a matrix, only its reason for waiting has it."""

import re
from collections.abc import Mapping
from typing import Any

from yurt.base.errors import Say

_NAMED = "\u2018(.*?)\u2019"
_TELLS_LABEL = re.compile(
    f"There are no nodes with the label {_NAMED}$|All nodes of label {_NAMED} are offline$"
    f"|.*doesn\u2019t have label {_NAMED}"
)
_TELLS_NODE_OR_LABEL = re.compile(
    f"Waiting for next available executor on {_NAMED}$"
    f"|{_NAMED} is (?:offline|reserved for jobs|not accepting tasks)"
    f"|.* lacks permission to run on {_NAMED}"
)
_TELLS_NOTHING = "Waiting for next available executor"
_SHUTTING_DOWN = "Jenkins is about to shut down"


class Labels:
    def __init__(self, say: Say) -> None:
        self._say = say
        self._known: dict[int, str] = {}  # Once a node matches, the reason names that instead.
        self._unparsed: set[int] = set()

    def waiting(
        self, queue: list[dict[str, Any]], nodes: Mapping[str, str]
    ) -> list[tuple[dict[str, Any], str]]:
        """The items that lack only a node, each with its label. `nodes` gives our nodes' labels."""
        present = {item["id"] for item in queue}
        self._known = {item: label for item, label in self._known.items() if item in present}
        self._unparsed &= present
        ready = (
            item
            for item in queue
            if item["buildable"] and not item.get("pending") and item["why"] != _SHUTTING_DOWN
        )
        return [(item, label) for item in ready if (label := self._label(item, nodes))]

    def _label(self, item: dict[str, Any], nodes: Mapping[str, str]) -> str | None:
        why = item["why"] or _TELLS_NOTHING
        if (expression := item["task"].get("labelExpression")) and not _has_label_parameter(item):
            return str(expression).strip().strip('"')
        if match := _TELLS_LABEL.match(why):
            self._known[item["id"]] = match[match.lastindex or 0]
        elif item["id"] in self._known:
            pass
        elif match := _TELLS_NODE_OR_LABEL.match(why):
            named = match[match.lastindex or 0]
            return nodes.get(named, named)
        elif why != _TELLS_NOTHING and item["id"] not in self._unparsed:
            self._unparsed.add(item["id"])
            self._say(
                f"cannot tell the label of {item['task'].get('url')} from {why!r}; "
                "Jenkins must answer in English"
            )
        return self._known.get(item["id"])


def _has_label_parameter(item: dict[str, Any]) -> bool:
    """Such a parameter overrides the job's own label."""
    return any(
        re.search(r"\.(Label|Node)ParameterValue$", parameter.get("_class", ""))
        for action in item.get("actions") or ()
        for parameter in action.get("parameters") or ()
    )
