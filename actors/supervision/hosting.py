"""Chooses the Ray that a server runs on, and prepares what its devices need to find the model."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from warmslot.actors.ray_host.driver import TOKEN_VARIABLES, Driver, JoinedRay
from warmslot.actors.ray_host.job import has_uploaded_folder
from warmslot.actors.ray_host.local_ray import LocalRay
from warmslot.actors.supervision.resources import choose_resources
from warmslot.errors import StartupError
from warmslot.kernels.interface import EngineLimits
from warmslot.loading.gpu import load_driver, named_gpus
from warmslot.machine import is_simulated, usable_cores
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings, Settings

if TYPE_CHECKING:
    from warmslot.actors.device import DeviceConfig

TRANSFER_STORE_BYTES = 1 << 30
"""Large checkpoints pass between replicas through an object store of this size. It is a file, filled on demand."""


def choose_ray(settings: Settings) -> Driver:
    if settings.cluster.ray_address:
        return JoinedRay(settings.cluster.ray_address, settings.cluster.token_port)
    if settings.cluster.is_lone:
        return LocalRay()
    device = settings.hardware.device
    wants_gpus = device == "cuda" or (device == "auto" and load_driver() and not is_simulated())
    gpus = list(filter(None, named_gpus(settings.hardware.gpus))) if wants_gpus else []
    resources = choose_resources(settings, [{"CPU": usable_cores(), "GPU": len(gpus)}])[0]
    wanted = max(1, settings.cluster.replicas) * resources.size
    if resources.kind == "GPU" and wanted > len(gpus):
        raise StartupError(f"the replicas need {wanted} GPUs, and {len(gpus)} are visible")
    return LocalRay(max(usable_cores(), wanted), gpus, TRANSFER_STORE_BYTES)


def for_nodes(settings: Settings) -> Settings:
    """Returns the settings with paths that actors can follow.

    A cluster's actors work in another folder, unless a Ray job has uploaded this one. Local actors have another home.
    """

    def absolute(name: str) -> str:
        if not settings.cluster.ray_address:
            return os.path.expanduser(name)  # noqa: PTH111 - a Path would rewrite an empty name
        return str(Path(name).absolute()) if name and not has_uploaded_folder() and Path(name).exists() else name

    draft = replace(settings.draft, model=absolute(settings.draft.model))
    return settings.updated(model=absolute(settings.source.model), mmproj=absolute(settings.vision.mmproj), draft=draft)


def may_download(settings: Settings) -> bool:
    """Returns whether devices may need the hub. On a private Ray they find the front end's download in the cache."""
    paths = filter(None, (settings.source.model, settings.draft.model))
    names_a_repo = not all(os.path.exists(os.path.expanduser(path)) for path in paths)  # noqa: PTH110, PTH111 - never raise
    uses_hub = names_a_repo or settings.source.hf_repo or settings.draft.hf_repo
    return bool(uses_hub and settings.cluster.ray_address and not settings.source.offline)


def hub_token(settings: Settings) -> str:
    """Returns the token that this server was given. Without one, each node uses its own variable or saved login."""
    return next(filter(None, (settings.source.hf_token, *map(os.environ.get, TOKEN_VARIABLES))), "")


@dataclass
class LoneModel:
    """The model of a lone replica. A new device rereads it at the offsets first found, so its files must not change."""

    weights: ModelWeights
    settings: DeviceSettings
    limits: EngineLimits
    disk_bytes: int
    path: str
    _stamps: list[tuple[int, int]] | None = field(default=None, init=False)

    def device_config(self) -> "DeviceConfig":
        from warmslot.actors.device import DeviceConfig

        path = Path(self.path)
        files = [path] if path.is_file() else sorted(path.glob("*.safetensors")) if self.path else []
        stamps = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]
        if self._stamps not in (None, stamps):
            raise StartupError(f"{self.path} has changed since the server started")
        self._stamps = stamps
        return DeviceConfig(self.weights, self.settings, self.limits, self.disk_bytes)
