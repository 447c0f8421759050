import pytest

from yurt.engines.local.runtime import Abilities, abilities_in, without_secrets


def podman(rootless, manager, version, controllers):
    keys = {"cgroupManager": manager, "cgroupVersion": version, "cgroupControllers": controllers}
    return abilities_in("podman", {"host": {"security": {"rootless": rootless}, **keys}})


@pytest.mark.parametrize(
    ("facts", "controllers"),
    [
        ((False, "cgroupfs", "v1", ["cpu", "blkio", "memory", "pids"]), {"cpu", "memory", "pids"}),
        ((True, "systemd", "v2", ["memory", "pids"]), {"memory", "pids"}),
        ((True, "cgroupfs", "v2", ["memory", "pids"]), set()),
        ((True, "systemd", "v1", None), set()),
    ],
)
def test_the_controllers_that_podman_can_use(facts, controllers):
    assert podman(*facts).controllers == controllers


def test_rootless_docker_with_no_cpu_controller():
    info = {"SecurityOptions": ["name=rootless"], "MemoryLimit": True, "PidsLimit": True}
    found = abilities_in("docker", info | {"CpuCfsQuota": False})
    assert found == Abilities(rootless=True, remaps_users=False, controllers={"memory", "pids"})


def test_a_logged_command_line_has_no_values_and_no_script():
    words = ["create", "--env=A=b=c", "--env=D", "--memory=9", "--entrypoint=sh", "id", "secret"]
    assert without_secrets(words) == "create --env=A --env=D --memory=9"
