"""Imports a library without one of its optional extras, to shorten start-up."""

import sys
from importlib import import_module


def import_without(library: str, extra: str) -> None:
    """The library finds the extra missing. Anything else can still import it afterwards."""
    if extra not in sys.modules:
        sys.modules[extra] = None  # type: ignore[assignment]
        try:
            import_module(library)
        finally:
            del sys.modules[extra]
