"""Root's service may become another user, and take its data folder along."""

import os
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_only_the_user_who_is_given_the_data_folder_can_use_it(work):
    script = """
        as() { user=$1; shift; setpriv --reuid $user --regid $user --clear-groups "$@"; }
        chown 65534 "$YURT_DATA_DIR"
        as 65534 touch "$YURT_DATA_DIR/a"
        for folder in "$YURT_DATA_DIR" "${YURT_DATA_DIR%/*}/" "${YURT_READY_FILE%/*}"; do
            if as 65533 ls "$folder"; then exit 1; fi
        done
        realpath "$YURT_DATA_DIR" >at
        exec sleep 300
    """
    service = {"run": script, "ready": {"command": "test -s at"}}
    work.jobs(a={"run": "true", "services": {"db": service}})
    assert work.run().outcomes("a") == ["ok"]
    assert not Path(work.read("at").strip()).parent.exists()
