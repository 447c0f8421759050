"""The entry point: sets up the process, runs the command line, and ends the process.

Start-up is most of the time of a short command, so this module imports nearly nothing by itself.
"""

import gc
import os
import signal
from contextlib import suppress

from yurt.base.imports import deferring, import_without, replacing


def main() -> None:
    # Imports and large files make many objects and few cycles. The default would scan them often.
    gc.set_threshold(100_000)
    _reserve_closed_streams()
    _undo_locale_coercion()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, children leave no status.
    with deferring():
        _import_libraries()
        from yurt.base import watchdog
        from yurt.cli import exiting, group
    watchdog.end_process_on_term()
    exiting.leave(group.run())


def _import_libraries() -> None:
    import gettext

    import_without("uuid", "_uuid")  # msgspec needs only the class.
    import_without("msgspec", "typing_extensions")  # Python 3.11 has all that it would take.
    with replacing(gettext, "gettext", str):  # click would search for translations, and has none.
        import click  # noqa: F401


def _reserve_closed_streams() -> None:
    """Keep yurt's files from taking the numbers 0 to 2. A command still finds those closed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _undo_locale_coercion() -> None:
    """In the C locale Python sets LC_CTYPE for itself, and jobs must not inherit that."""
    if os.environ.get("LC_CTYPE") not in ("C.UTF-8", "C.utf8", "UTF-8"):
        return
    from yurt.base.procfs import environment_of

    with suppress(OSError):
        given = environment_of("self")
        del os.environ["LC_CTYPE"]
        if "LC_CTYPE" in given:
            os.environ["LC_CTYPE"] = given["LC_CTYPE"]
