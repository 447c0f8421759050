"""A valid `jenkins` section, and how an agent is started."""

from msgspec import Struct

from yurt.spec.model import ReadOnlyFolder, Service

# Of a permanent agent. It is part of a pool's revision, so an edit would restart every such agent.
_START_AGENT = """\
jar=/usr/share/jenkins/agent.jar
if [ ! -e $jar ]; then
    jar=$PWD/agent.jar source=$JENKINS_URL/jnlpJars/agent.jar
    curl -fsSLo "$jar" "$source" 2>/dev/null || wget -qO "$jar" "$source"
fi
# Through a descriptor, so that the secret is in no argument, file or build's environment.
exec 3<<END
$JENKINS_SECRET
END
unset JENKINS_SECRET
exec java -Xmx$((YURT_AGENT_MEMORY_MB / 2))m -XX:+UseSerialGC -jar "$jar" -url "$JENKINS_URL/" \\
    -name "$JENKINS_AGENT_NAME" -secret @/dev/fd/3 -webSocket -workDir "$PWD" -noReconnectAfter 10m
"""


class Jenkins(Struct, frozen=True, kw_only=True):
    url: str
    user: str
    token_env: str = "JENKINS_API_TOKEN"
    images: tuple[str, ...] = ()
    workers: dict[str, int | None] = {}  # With the most agents at once.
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
    java: dict[str, ReadOnlyFolder] = {}  # By C library.
    agent_url: str | None = None
    ca_file: str | None = None

    @property
    def agent_script(self) -> tuple[str, ...]:
        """As it is stored, with any #! line not yet acted on."""
        return self.agent_run or ("/bin/sh", "-e", "-c", _START_AGENT)

    def agent_variables(self, name: str) -> dict[str, str]:
        megabytes = str(self.agent_memory >> 20)
        return {
            "JENKINS_URL": self.agent_url or self.url,
            "JENKINS_AGENT_NAME": name,
            "YURT_AGENT_MEMORY_MB": megabytes,
        }
