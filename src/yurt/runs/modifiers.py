"""Modifiers that installed packages offer."""

from yurt.policy.retry import Modifier
from yurt.spec.rules import MODIFIER_GROUP


def find_modifier(name: str) -> Modifier:
    from importlib.metadata import entry_points

    modifier: Modifier = entry_points(group=MODIFIER_GROUP)[name].load()
    return modifier
