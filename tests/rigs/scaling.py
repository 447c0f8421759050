"""A workspace with a server, and plain Nomad jobs for it to scale."""

import uuid

from tests.rigs.http import request
from tests.rigs.pools import PoolWorkspace

POLICY = {"Enabled": True, "MinCount": 1, "MaxCount": 4, "Cooldown": 1, "ScaleOutCount": 2}


class Bench(PoolWorkspace):
    def __init__(self, root, cluster):
        super().__init__(
            root,
            prefix=cluster.sandbox.prefix,
            env=cluster.env | {"SHERPA_CLUSTER_NAME": uuid.uuid4().hex},
        )
        self.cluster = cluster

    def serve(self, *args, **options):
        server = super().serve(*args, **options)
        self.url = self.env["YURT_ADDR"] = server.url
        return server

    def ask(self, method, path, body=None, url=None):
        return self.cluster.sandbox.call(request, method, (url or self.url) + path, body)

    def refusal(self, path, body=None):
        reply = self.ask("POST", path, body)
        return reply.status, reply.text

    def submit(self, name, deploys=False, **groups):
        """Each group with its count, and perhaps its meta and script."""

        def group(label, count, meta=None, script="exec sleep 3000"):
            task = {
                "Name": "t",
                "Driver": "raw_exec",
                "Config": {"command": "/bin/sh", "args": ["-c", script]},
                "Resources": {"CPU": 500, "MemoryMB": 100},
            }
            update = (
                {"MaxParallel": 1, "MinHealthyTime": 250 * 10**9} if deploys else {"MaxParallel": 0}
            )
            return {"Name": label, "Count": count, "Meta": meta, "Tasks": [task], "Update": update}

        job = {
            "ID": name,
            "Type": "service",
            "TaskGroups": [group(label, *facts) for label, facts in groups.items()],
        }
        self.cluster.api("POST", "/v1/jobs", {"Job": job})

    def counts(self, name):
        return [
            group["Count"] for group in self.cluster.api("GET", f"/v1/job/{name}")["TaskGroups"]
        ]

    def reason(self, group):
        return next(
            (
                each["reason"]
                for each in self.ask("GET", "/api/scaling").json
                if each["name"] == group
            ),
            "",
        )

    def close(self):
        super().close()
        for job in self.cluster.jobs():
            self.cluster.api("DELETE", f"/v1/job/{job}?purge=true")
