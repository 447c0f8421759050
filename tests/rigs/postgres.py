"""This machine's PostgreSQL, also as an image that starts as the official one does."""

import tarfile
from pathlib import Path

from tests.rigs import containers
from tests.rigs.needs import need

IMAGE = "localhost/postgres:1"
# As root it prepares the folder. It then fills it while listening on no address, and starts anew.
_ENTRY_POINT = """#!/bin/sh -e
if [ "$(id -u)" = 0 ]; then
    mkdir -p /data /tmp && chown postgres /data && chmod 1777 /tmp
    exec start-stop-daemon -S -c postgres -n none -x "$0" -- "$@"
fi
initdb --no-sync --auth=trust --locale=C /data >/dev/null
echo 'host all all all trust' >>/data/pg_hba.conf
echo "create database $POSTGRES_DB" | postgres --single -F -D /data postgres >/dev/null
exec "$@" -F -D /data -k /tmp -h '*' -c shared_buffers=8MB
"""


def programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
    need(found, "PostgreSQL")
    return found[-1].parent


def add_image(runtime, folder):
    archive, home = containers.root_filesystems(folder)[containers.IMAGE], programs().parent
    with tarfile.open(archive, "a") as tar:
        modules = (home / f"lib/{name}.so" for name in ("plpgsql", "dict_snowball"))
        commands = (home / "bin" / name for name in ("postgres", "initdb", "pg_isready"))
        containers.add_programs(tar, *commands, *modules)
        for name in ("postgresql/" + home.name, "zoneinfo/UTC", "zoneinfo/Etc"):
            containers.add_folders(tar, f"/usr/share/{name}")
            tar.add(f"/usr/share/{name}", filter=lambda each: None if "/man" in each.name else each)
        containers.add_text(tar, "etc/passwd", "root:x:0:0::/:\npostgres:x:70:70::/:\n")
        containers.add_text(tar, "etc/group", "root:x:0:\npostgres:x:70:\n")
        containers.add_text(tar, "enter", _ENTRY_POINT, 0o755)
    changes = (f"ENV PATH=/bin:{home}/bin", 'ENTRYPOINT ["/enter"]', 'CMD ["postgres"]')
    runtime.add_image(IMAGE, archive, *changes)
