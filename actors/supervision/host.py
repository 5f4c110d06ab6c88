"""The Ray that a server runs on, and what its models share there."""

import asyncio
from typing import TYPE_CHECKING

from warmslot.actors.ray_host.driver import Driver
from warmslot.actors.supervision.hosting import choose_ray
from warmslot.actors.supervision.resources import ReplicaResources
from warmslot.actors.transport.token_server import TokenSocketServer
from warmslot.settings import Settings

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup

RAY_DIED = "a process of the local Ray died"


class RayHost:
    """A process has at most one at a time, since it can join only one Ray."""

    token_server: TokenSocketServer

    def __init__(self, settings: Settings, is_shared: bool = False) -> None:
        """If it is shared, several models run on it, and replicas of the same number share their CPUs or GPU."""
        self.driver: Driver = choose_ray(settings)
        self.settings, self.is_shared = settings, is_shared
        self.loss: asyncio.Task[None] | None = None  # once Ray has started, this ends when it dies
        self._groups: dict[tuple[ReplicaResources, int], PlacementGroup] = {}

    async def start(self) -> None:
        await self.driver.start()
        self.token_server = TokenSocketServer(self.driver.listen())
        self.loss = asyncio.create_task(self.driver.lost())

    async def group(self, resources: ReplicaResources, number: int) -> "PlacementGroup":
        """Returns the placement group of the replicas with this number, and reserves it if it is new."""
        from ray.util.placement_group import placement_group

        def find() -> "PlacementGroup":
            if (resources, number) not in self._groups:
                self._groups[resources, number] = placement_group([{resources.kind: resources.size}])
            return self._groups[resources, number]

        return await self.driver.ask(find)

    async def release_group(self, resources: ReplicaResources, number: int) -> None:
        from ray.util.placement_group import remove_placement_group

        await self.driver.ask(lambda: remove_placement_group(self._groups.pop((resources, number))))

    async def release_groups(self) -> None:
        for resources, number in list(self._groups):
            await self.release_group(resources, number)

    async def close(self) -> None:
        """Ends every actor, and returns when all the processes of a private Ray have gone."""
        if self.loss:
            await self.token_server.close()
            self.loss.cancel()
        await self.driver.close()
