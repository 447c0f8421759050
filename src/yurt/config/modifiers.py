"""The retry modifiers that installed packages offer."""

from typing import TYPE_CHECKING

from yurt.base.errors import suggest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

MODIFIER_GROUP = "yurt.modifiers"


def installed_modifiers() -> "EntryPoints":
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    return entry_points(group=MODIFIER_GROUP)


def parse_modifier(name: str) -> str:
    if name not in (installed := installed_modifiers().names):
        raise ValueError(
            f"no installed package offers '{name}' under the entry point {MODIFIER_GROUP}; "
            + suggest(name, sorted(installed))
        )
    return name
