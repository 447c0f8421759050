"""A workspace whose pools are taken down afterwards."""

import json
import shutil
import subprocess
import sys

from tests.rigs.needs import PATIENCE, ROOT, until
from tests.rigs.workspace import Workspace

# Holds a lock on its index, is slow to die, and says so if it ever meets another holder.
HOLDER = """
exec 9>"$HERE/$YURT_NAME.lock"; flock -n 9 || echo $YURT_NAME >>"$HERE/clash"
echo $YURT_GENERATION >>"$YURT_DATA_DIR/lives"
echo $$ $YURT_DATA_DIR $YURT_PEERS_FILE >"$HERE/$YURT_NAME"
echo "+$YURT_INDEX $VERSION $(wc -l <"$YURT_PEERS_FILE")" | tee -a "$HERE/trail"
trap 'sleep 0.5; echo "-$YURT_INDEX" >>"$HERE/trail"; exit' TERM
sleep 3000 9>&- & wait
"""


def holders(version="1", **keys):
    return {
        "run": HOLDER,
        "pass_env": ["HERE"],
        "env": {"VERSION": version},
        "memory": "64MB",
        **keys,
    }


class PoolWorkspace(Workspace):
    def pools(self, jobs=None, top=None, **pools):
        (draft := self / "draft").write_text(
            json.dumps({"pools": pools, "jobs": jobs or {}, **(top or {})}, indent=1)
        )
        draft.replace(self / "yurt.yaml")

    def pool(self, *args):
        done = self.yurt("pool", *args)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def status(self, name):
        return json.loads(self.pool("status", name, "--json"))

    def members(self, name):
        return self.status(name)["members"]

    def twin(self, name):
        """Another machine's workspace, with a store of its own and a copy of the file."""
        other = PoolWorkspace(self.root / name, prefix=self.prefix)
        other.env = self.env | {"YURT_STATE_DIR": str(other.state)}
        shutil.copy(self / "yurt.yaml", other.path)
        return other

    def await_members(self, name, /, patience=PATIENCE, **wanted):
        """Until the members' fields are as given, such as state=["ready", "ready"]."""
        members = []

        def are_there():
            members[:] = self.members(name)
            return all([each[key] for each in members] == values for key, values in wanted.items())

        try:
            until(are_there, "its members", patience)
        except AssertionError:
            raise AssertionError(f"wanted {wanted}, and still have {members}") from None
        return members

    def serve(self, *args, listen="127.0.0.1:0", settings=None):
        """Give the server, with its address as `url`. `settings` are for with_settings.py."""
        self.log, prefix = self.root / f"serve-{len(self._started)}.log", self.prefix
        if settings:
            launcher = ROOT / "tests/rigs/with_settings.py"
            self.prefix = [*prefix, sys.executable, "-P", launcher, json.dumps(settings)]
        with self.log.open("w") as log:
            server = self.start(
                "serve", f"--listen={listen}", *args, stdout=subprocess.DEVNULL, stderr=log
            )
        self.prefix = prefix
        server.url = self.await_said("listening on ").split()[-1]
        return server

    def await_said(self, text):
        """The line with that text, from the latest server."""
        log = self.log
        return until(
            lambda: next((line for line in log.read_text().splitlines() if text in line), None),
            text,
        )

    def close(self):
        super().close()
        if (self / "yurt.yaml").exists() and (
            listed := self.yurt("pool", "status", "--json")
        ).returncode == 0:
            for pool in json.loads(listed.stdout):
                if pool["members"]:
                    self.yurt("pool", "down", pool["name"])
