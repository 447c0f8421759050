"""What a file's keys do in a run. Most tests call yurt in this process, which is far quicker."""

import os
import textwrap

import pytest

import yurt


@pytest.fixture
def run(work, monkeypatch):
    """Writes the file, if one is given, and runs it."""
    for name in os.environ.keys() - work.env.keys():
        monkeypatch.delenv(name)

    def run(text=None, *jobs, vars=None, **options):
        if text:
            work.write(textwrap.dedent(text))
        project = yurt.load(work / "yurt.yaml", vars=vars)
        return yurt.run(project, jobs, state_dir=work.state, capacity_cpu=4, **options)

    return run
