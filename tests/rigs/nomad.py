"""A throwaway Nomad cluster on a sandbox's loopback. Each client has cgroups of its own."""

import json
import os
import shutil
import ssl
import tempfile
import urllib.request
from pathlib import Path

from tests.rigs import containers
from tests.rigs.needs import IN_GUEST, need_programs, until
from tests.rigs.sandbox import Sandbox, WholeGuest

Machine = WholeGuest if IN_GUEST else Sandbox

# Left alone, Nomad asks cloud metadata addresses, Consul, Vault, Docker and its makers' server.
_COMMON = """
name = "{name}"
data_dir = "{folder}/{name}/data"
bind_addr = "127.0.0.1"
disable_update_check = true
ports {{ http = {port}, rpc = {rpc}, serf = {serf} }}
advertise {{ http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }}
consul {{ auto_advertise = false, server_auto_join = false, client_auto_join = false }}
plugin "docker" {{
  config {{
    endpoint = "unix://{folder}/{name}/docker.sock"
    gc {{ image = false }}
    volumes {{ enabled = true }}
  }}
}}
"""
_SERVER = f"""
server {{
  enabled = true
  bootstrap_expect = 1
  min_heartbeat_ttl = "4s"
  heartbeat_grace = "{600 if IN_GUEST else 6}s"
}}
"""
_CLIENT = """
client {{
  enabled = true
  servers = ["127.0.0.1:4647"]
  network_interface = "lo"
  cpu_total_compute = 20000
  memory_total_mb = {memory}
  min_dynamic_port = {low}
  max_dynamic_port = {high}
  gc_disk_usage_threshold = 99
  gc_inode_usage_threshold = 99
  meta {{ number = "{number}" }}
  chroot_env {{ {chroot} }}
  options = {{
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist" = "{drivers}"
  }}
}}
plugin "raw_exec" {{ config {{ enabled = true }} }}
"""


class Cluster:
    def __init__(
        self, clients=1, drivers="raw_exec", config="", secure=False, memory_mib=4096, bridge=False
    ):
        need_programs("nomad")
        self.sandbox = Machine()
        # Short, for the sockets in it; and open to tasks that run as nobody.
        self.folder = Path(tempfile.mkdtemp(prefix="nomad-"))
        self.folder.chmod(0o711)
        self.env = {"YURT_ENGINE": "nomad", "NOMAD_ADDR": "http://127.0.0.1:4646"}
        self.token, self.docker = None, None
        self._drivers, self._config, self._tls = drivers, config, None
        self._memory_mib, self._bridge = memory_mib, bridge
        self._machines, self._agents = {}, {}
        try:
            if secure:
                self._make_certificates()
            self.start_server()
            if secure:
                self.token = self.api("POST", "/v1/acl/bootstrap")["SecretID"]
            for number in range(1, clients + 1):
                self.start_client(number, wait=False)
            until(lambda: len(self.ready_nodes()) == clients, "the clients")
        except BaseException:
            self.close()
            raise

    def start_server(self):
        self._start("server", 0, _SERVER)
        until(lambda: self.api("GET", "/v1/status/leader", check=False), "a leader")

    def start_client(self, number, wait=True):
        low, name = 19000 + 1000 * number, f"client{number}"
        chroot = ""
        if self._drivers == "exec":  # The default copies gigabytes for each task.
            (root := self.folder / "chroot").mkdir(exist_ok=True)
            shutil.unpack_archive(containers.root_filesystems(self.folder)[containers.IMAGE], root)
            chroot = f'"{root}/bin" = "/bin", "/etc/passwd" = "/etc/passwd"'
        self._start(
            name,
            number,
            _CLIENT.format(
                low=low,
                high=low + 999,
                number=number,
                drivers=self._drivers,
                chroot=chroot,
                memory=self._memory_mib,
            ),
        )
        until(lambda: not wait or name in self.ready_nodes(), name)

    def _start(self, name, number, config):
        (home := self.folder / name).mkdir(exist_ok=True)
        port = 4646 + 10 * number
        common = _COMMON.format(
            name=name, folder=self.folder, port=port, rpc=port + 1, serf=port + 2
        )
        (home / "agent.hcl").write_text(common + config + self._config)
        if name not in self._machines:
            self._machines[name] = Machine(self.sandbox)
            if number and "docker" in self._drivers:
                self.docker = containers.docker(self._machines[name], home, bridge=self._bridge)
        # raw_exec tasks inherit the agent's environment.
        env = {"PATH": os.environ["PATH"], "TMPDIR": str(self.folder)}
        self._agents[name] = self._machines[name].start(
            "nomad", "agent", "-config", home / "agent.hcl", log=home / "log", env=env
        )

    def machine(self, name):
        return self._machines[name]

    def kill(self, name):
        """The agent only: its tasks run on."""
        self._agents[name].kill()
        self._agents[name].wait()

    def pid(self, name):
        return self._agents[name].pid

    def drain(self, name, seconds=3600):
        """With None, it ends the drain and makes the node eligible again."""
        node = next(each["ID"] for each in self.api("GET", "/v1/nodes") if each["Name"] == name)
        spec = seconds and {"Deadline": seconds * 10**9}
        self.api("POST", f"/v1/node/{node}/drain", {"DrainSpec": spec, "MarkEligible": not spec})

    def submit(self, hcl):
        self.api("POST", "/v1/jobs", {"Job": self.api("POST", "/v1/jobs/parse", {"JobHCL": hcl})})

    def token_for(self, rules):
        name = f"policy{len(self.api('GET', '/v1/acl/policies'))}"
        self.api("POST", f"/v1/acl/policy/{name}", {"Name": name, "Rules": rules})
        return self.api("POST", "/v1/acl/token", {"Type": "client", "Policies": [name]})["SecretID"]

    def _make_certificates(self):
        for step in (
            ["ca", "create"],
            ["cert", "create", "-server", "-additional-dnsname=client.global.nomad"],
            ["cert", "create", "-cli"],
        ):
            self.sandbox.run("nomad", "tls", *step, cwd=self.folder)
        authority, own, cli = (
            self.folder / name
            for name in ("nomad-agent-ca.pem", "global-server-nomad", "global-cli-nomad")
        )
        self._config += f"""
            acl {{ enabled = true }}
            tls {{
              http = true
              rpc = true
              verify_https_client = true
              ca_file = "{authority}"
              cert_file = "{own}.pem"
              key_file = "{own}-key.pem"
            }}
        """
        self._tls = ssl.create_default_context(cafile=authority)
        self._tls.load_cert_chain(f"{cli}.pem", f"{cli}-key.pem")
        self.env |= {
            "NOMAD_ADDR": "https://127.0.0.1:4646",
            "NOMAD_CACERT": str(authority),
            "NOMAD_CLIENT_CERT": f"{cli}.pem",
            "NOMAD_CLIENT_KEY": f"{cli}-key.pem",
            "NOMAD_TLS_SERVER_NAME": "server.global.nomad",
        }

    def api(self, method, path, body=None, check=True):
        return self.sandbox.call(self._request, method, path, body, check)

    def _request(self, method, path, body, check):
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        )
        data = None if body is None else json.dumps(body).encode()
        headers = {"X-Nomad-Token": self.token} if self.token else {}
        try:
            with opener.open(
                urllib.request.Request(self.env["NOMAD_ADDR"] + path, data, headers, method=method),
                timeout=30,
            ) as reply:
                return json.loads(reply.read() or "null")
        except OSError as error:
            if check:
                raise AssertionError(getattr(error, "read", str)()) from error
            return None

    def ready_nodes(self):
        nodes = self.api("GET", "/v1/nodes", check=False) or []
        return {
            node["Name"]: node
            for node in nodes
            if node["Status"] == "ready"
            and any(driver["Healthy"] for driver in (node["Drivers"] or {}).values())
        }

    def jobs(self):
        return [job["ID"] for job in self.api("GET", "/v1/jobs?namespace=*")]

    def oversubscribe(self, enabled):
        config = self.api("GET", "/v1/operator/scheduler/configuration")["SchedulerConfig"]
        self.api(
            "POST",
            "/v1/operator/scheduler/configuration",
            config | {"MemoryOversubscriptionEnabled": enabled},
        )

    def close(self):
        for sandbox in (*self._machines.values(), self.sandbox):
            sandbox.close()
        shutil.rmtree(self.folder, ignore_errors=True)
