"""A placed Nomad task, for tests that stand in for the API behind it."""

import asyncio

from yurt.engines.nomad.task.task import Task


def allocation(status="running", state="running"):
    """`status` is the allocation's, and `state` that of its main task."""
    placement = {"ID": "a", "NodeID": "n", "NodeName": "n", "DesiredStatus": "run"}
    return placement | {"ClientStatus": status, "TaskStates": {"job": {"State": state}}}


def task_behind(api, status="running", state="running"):
    task = Task(api, "job", asyncio.Event())
    task.allocation = allocation(status, state)
    return task
