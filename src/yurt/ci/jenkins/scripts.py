"""The commands that start agents, and the certificates that those are given."""

import re
from importlib.resources import files
from pathlib import Path

from yurt.base.text import refuse_special_files
from yurt.model.agents import Jenkins
from yurt.model.scripts import DEFAULT_SHELL

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_FETCH, _START = (
    files(__package__).joinpath(name).read_text() for name in ("fetch_agent.sh", "start_agent.sh")
)

SINGLE_USE = (*DEFAULT_SHELL, "-c", _START)
PERMANENT = (*DEFAULT_SHELL, "-c", _FETCH + _START)


def certificates(settings: Jenkins) -> list[bytes]:
    """Split the file, since the agent reads only one from each `-cert`."""
    refuse_special_files(settings.ca_file, may_be_pipe=False)
    return _CERTIFICATE.findall(Path(settings.ca_file).read_bytes()) if settings.ca_file else []
