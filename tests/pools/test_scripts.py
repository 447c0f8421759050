import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def test_a_member_and_its_check_name_their_interpreters(work):
    run = '#!/usr/bin/env perl\nopen F, ">$ENV{YURT_DATA_DIR}/up"; sleep 3000'
    check = "#!/bin/bash\n[[ -e $YURT_DATA_DIR/up ]]"
    work.pools(p={"run": run, "ready": {"command": check}, "memory": "64MB"})
    work.pool("up", "p")
    work.await_members("p", state=["ready"], generation=[1])
