"""Chooses the Ray that a server runs on, and prepares what its devices need to find the model."""

import os
from dataclasses import replace
from pathlib import Path

from warmslot.actors.ray_host.driver import TOKEN_VARIABLES, Driver, JoinedRay
from warmslot.actors.ray_host.job import has_uploaded_folder
from warmslot.actors.ray_host.local_ray import LocalRay
from warmslot.actors.supervision.resources import choose_resources
from warmslot.errors import StartupError
from warmslot.loading.gpu import load_driver, named_gpus
from warmslot.machine import is_simulated, usable_cores
from warmslot.settings import Settings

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
    """Returns this server's token, if others may download. Without one, a node uses its own variable or saved login."""
    if not may_download(settings):
        return ""
    return next(filter(None, (settings.source.hf_token, *map(os.environ.get, TOKEN_VARIABLES))), "")
