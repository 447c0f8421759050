"""The controller of a project that has one."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING

from yurt.pools.tender import Tender

if TYPE_CHECKING:
    from yurt.jenkins.controller import Controller


@asynccontextmanager
async def attended(tender: Tender) -> AsyncIterator["Controller | None"]:
    """Lets the tender look after pools of permanent agents."""
    if tender.project.jenkins is None:
        yield None
        return
    from yurt.jenkins.controller import Controller
    from yurt.jenkins.static import StaticAgents

    async with aclosing(Controller(tender.project.jenkins)) as controller:
        tender.attendant = StaticAgents(controller, tender.project.name)
        yield controller
