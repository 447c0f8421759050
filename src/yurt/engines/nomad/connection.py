"""The way to a Nomad cluster, and what is known of its nodes."""

from yurt.base.errors import Say
from yurt.engines.nomad.attempts import Attempts
from yurt.engines.nomad.cluster.nodes import Cluster
from yurt.engines.nomad.task.task import job_ids
from yurt.net.nomad.api import OUTAGE_SECONDS, Api


class NomadConnection:
    def __init__(self, say: Say) -> None:
        self._say = say
        self._is_connected = False
        #: The workers of this process, once its engine is open.
        self.attempts: Attempts | None = None

    @property
    def name(self) -> str:
        return self.api.settings

    async def connect(self) -> None:
        self.api, self._is_connected = Api(self._say), True
        self.api.patience = 2
        self.cluster = await Cluster.fetch(self.api)
        self.api.patience = OUTAGE_SECONDS

    async def disconnect(self) -> None:
        if self._is_connected:
            await self.api.close()

    def total_memory(self) -> int:
        return sum(node.memory for node in self.cluster.nodes if node.takes_work)

    def lose_patience(self) -> None:
        self.api.lose_patience()

    async def tidy(self) -> None:
        if self.attempts:
            await self.attempts.tidy()

    async def has_workers(self, prefix: str) -> bool:
        return bool(await job_ids(self.api, prefix))
