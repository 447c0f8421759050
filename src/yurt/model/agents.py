"""A valid `jenkins` section."""

from msgspec import Struct

from yurt.model.specs import ReadOnlyFolder, Service


class Jenkins(Struct, frozen=True, kw_only=True):
    url: str
    user: str
    token_env: str = "JENKINS_API_TOKEN"
    images: tuple[str, ...] = ()
    workers: dict[str, int | None] = {}  # The most agents at once of each allowed worker.
    vars: dict[str, tuple[str, ...]] = {}
    constraints: tuple[str, ...] = ()
    memory_max: int = 16 << 30
    cpu_max: float = 4
    max_agents: int = 50
    default_worker: str | None = None
    agent_memory: int = 256 << 20
    agent_run: tuple[str, ...] = ()
    boot_timeout: float = 300
    idle_timeout: float = 30
    attempts: int = 3
    services: dict[str, Service] = {}
    java: dict[str, ReadOnlyFolder] = {}  # A runtime for each C library.
    agent_url: str | None = None
    ca_file: str | None = None

    def agent_variables(self, name: str) -> dict[str, str]:
        return {
            "JENKINS_URL": self.agent_url or self.url,
            "JENKINS_AGENT_NAME": name,
            "YURT_AGENT_MEMORY_MB": str(self.agent_memory >> 20),
        }
