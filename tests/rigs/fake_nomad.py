"""Answers in the shapes of Nomad's API, for more jobs than one machine could really run.

Only for benchmarks. Run as `python -m tests.rigs.fake_nomad SOCKET LATENCY`.
"""

import asyncio
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web

NODE = {
    "ID": "node",
    "Name": "node",
    "Status": "ready",
    "SchedulingEligibility": "eligible",
    "ModifyIndex": 1,
    "Datacenter": "dc1",
    "NodeClass": "",
    "Meta": {},
    "HTTPAddr": "127.0.0.1:4646",
    "Attributes": {"kernel.name": "linux", "nomad.version": "1.11.3", "os.cgroups.version": "2"},
    "Drivers": {"raw_exec": {"Detected": True}},
    "NodeResources": {"Cpu": {"CpuShares": 10**7}, "Memory": {"MemoryMB": 10**7}},
}
EVENT = {
    "Type": "Started",
    "Time": 1,
    "DisplayMessage": "Task started by client",
    "Details": {},
    "Message": "",
}
USAGE = {
    "CpuStats": {
        "Measured": ["System Mode", "User Mode", "Percent"],
        "Percent": 2.5,
        "SystemMode": 0.5,
        "UserMode": 2.0,
        "TotalTicks": 50.0,
        "ThrottledPeriods": 0,
        "ThrottledTime": 0,
    },
    "MemoryStats": {
        "Measured": ["RSS", "Swap"],
        "RSS": 2**25,
        "Cache": 0,
        "Swap": 0,
        "Usage": 0,
        "MaxUsage": 0,
        "KernelUsage": 0,
        "KernelMaxUsage": 0,
        "MappedFile": 0,
    },
    "DeviceStats": None,
}


def file_entry(name):
    return {
        "Name": name,
        "IsDir": False,
        "Size": 10,
        "FileMode": "-rw-r--r--",
        "ModTime": "2026-01-01T00:00:00Z",
        "ContentType": "text/plain",
    }


class FakeNomad:
    def __init__(self, latency):
        self.latency, self.jobs, self.variables, self.index = latency, {}, {}, 1
        self.peers, self.connections, self.most_connections = "", set(), 0

    def stub(self, job):
        counts = {"Queued": 0, "Complete": 0, "Failed": 0, "Starting": 0, "Lost": 0, "Unknown": 0}
        summary = {
            group["Name"]: {"Running": group["Count"], **counts} for group in job["TaskGroups"]
        }
        same = {key: job[key] for key in ("ID", "Type", "JobModifyIndex")}
        return {
            **same,
            "Name": job["ID"],
            "Stop": False,
            "Status": "running",
            "JobSummary": {"Summary": summary, "ModifyIndex": 1},
        }

    def allocations(self, job):
        resources = {"Tasks": {"job": {"Cpu": {"CpuShares": 100}, "Memory": {"MemoryMB": 64}}}}
        state = {
            "ClientStatus": "running",
            "DesiredStatus": "run",
            "NodeID": "node",
            "NodeName": "node",
            "CreateIndex": 1,
        }
        return [
            {
                "ID": f"{job['ID']}.{group['Name']}.{number}",
                "JobID": job["ID"],
                "TaskGroup": group["Name"],
                **state,
            }
            | {
                "TaskStates": {"job": {"State": "running", "Events": [EVENT] * 3}},
                "AllocatedResources": resources,
            }
            for group in job["TaskGroups"]
            for number in range(group["Count"])
        ]

    async def answer(self, request):
        self.connections = {each for each in self.connections if not each.is_closing()} | {
            request.transport
        }
        self.most_connections = max(self.most_connections, len(self.connections))
        if len(self.connections) > 100:
            return web.Response(status=429, text="too many concurrent connections")
        await asyncio.sleep(self.latency)
        body = await request.json() if request.can_read_body else None
        found = self.route(request.method, request.path.split("/")[2:], request.query, body)
        return web.Response(status=404) if found is ... else web.json_response(found)

    def route(self, method, path, query, body):
        self.index += method != "GET"
        match method, path:
            case "GET", ["nodes"]:
                return [NODE]
            case "GET", ["node", "pools"]:
                return []
            case "GET", ["node", _]:
                return NODE
            case "POST", ["jobs"]:
                self.jobs[body["Job"]["ID"]] = body["Job"] | {
                    "JobModifyIndex": self.index,
                    "Stop": False,
                    "Status": "running",
                }
                return {}
            case "GET", ["jobs"]:
                return [
                    self.stub(job)
                    for name, job in self.jobs.items()
                    if name.startswith(query.get("prefix", ""))
                ]
            case "GET", ["job", name]:
                return self.jobs[name]
            case "GET", ["job", name, "allocations"]:
                return self.allocations(self.jobs[name])
            case "GET", ["client", "fs", "ls", _]:
                return [
                    file_entry(name)
                    for name in (
                        "go",
                        "helpers",
                        "log",
                        "main",
                        "peers",
                        "pid",
                        "seen",
                        f"peers-{self.peers}",
                    )
                ]
            case "GET", ["client", "allocation", _, "checks"]:
                return {"1": {"Check": "ready", "Status": "success", "Output": "nomad: tcp ok"}}
            case "GET", ["job", _, "deployment"]:
                return None
            case "GET", ["client", "allocation", _, "stats"]:
                return {
                    "ResourceUsage": USAGE,
                    "Tasks": {"job": {"ResourceUsage": USAGE, "Pids": {"1": USAGE}}},
                    "Timestamp": 1,
                }
            case "PUT", ["var", *names]:
                self.variables["/".join(names)] = body | {"ModifyIndex": self.index}
                return {}
            case "GET", ["var", *names]:
                return self.variables.get("/".join(names), ...)
            case "GET", ["vars"]:
                return [
                    {"Path": name, "ModifyIndex": each["ModifyIndex"]}
                    for name, each in self.variables.items()
                    if name.startswith(query["prefix"])
                ]
            case "GET", ["fake", "connections"]:
                return self.most_connections
            case "PUT", ["fake", "peers"]:
                self.peers = body
                return {}
        return ...


@contextmanager
def running(folder, latency=0.0):
    """Gives its address."""
    socket = folder / "nomad.sock"
    command = [sys.executable, "-m", "tests.rigs.fake_nomad", socket, str(latency)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            while not socket.exists() and process.poll() is None:
                time.sleep(0.05)
            yield f"unix://{socket}"
        finally:
            process.kill()


if __name__ == "__main__":
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", FakeNomad(float(sys.argv[2])).answer)
    web.run_app(app, path=sys.argv[1], print=None, access_log=None)
