"""The flags by which a run takes its place among others."""

from typing import TYPE_CHECKING, Any

import click

from yurt.cli import options

if TYPE_CHECKING:
    from yurt.runs.queue.submitting import Terms

NAMES = ("priority", "notify", "after", "after_any", "until_logout")
PRIORITY = click.IntRange(-(10**6), 10**6)

of_any_run = options.together(
    click.option("--priority", type=PRIORITY, metavar="N", help="Higher goes first. Default: 0."),
    click.option(
        "--notify",
        metavar="COMMAND",
        help="A shell command that gets the run's JSON on stdin when it has ended, in any way.",
    ),
)
of_detached_run = options.together(
    click.option(
        "--after", metavar="RUN", multiple=True, help="Start only once that run has succeeded."
    ),
    click.option(
        "--after-any",
        metavar="RUN",
        multiple=True,
        help="Start once that run has ended, in any way.",
    ),
    click.option(
        "--until-logout", is_flag=True, help="Accept the work although a logout would stop it."
    ),
)


def take_terms(flags: dict[str, Any]) -> "Terms":
    """Remove these flags from a command's values."""
    from yurt.runs.queue.submitting import Terms

    given = {name: flags.pop(name) for name in NAMES}
    given["priority"] = given["priority"] or 0
    return Terms(**given)
