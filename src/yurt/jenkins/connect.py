"""The controller of a project that has one."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING

from yurt.pools.controller import PoolController

if TYPE_CHECKING:
    from yurt.jenkins.controller import Controller


@asynccontextmanager
async def attended(pool_controller: PoolController) -> AsyncIterator["Controller | None"]:
    """Lets the pool_controller look after pools of permanent agents."""
    if pool_controller.project.jenkins is None:
        yield None
        return
    from yurt.jenkins.controller import Controller
    from yurt.jenkins.static import StaticAgents

    async with aclosing(Controller(pool_controller.project.jenkins)) as controller:
        pool_controller.hooks = StaticAgents(controller, pool_controller.project.name)
        yield controller
