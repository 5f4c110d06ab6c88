"""Loads a model in the process that will become the device actor, while Ray is still starting."""

import sys
import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING

from warmslot.collector import rare_collections
from warmslot.logs import start_logging
from warmslot.settings import DeviceSettings

if TYPE_CHECKING:
    from warmslot.kernels.interface import EngineLimits, ModelRunner
    from warmslot.models.spec import ModelWeights

_unclaimed: list["EarlyLoad"] = []


class EarlyLoad:
    """Builds a runner on a thread of its own. The front end makes it, and the device's process starts it."""

    clock: int  # counts the CPU time of the loading thread, for as long as that runs
    runner: "Future[ModelRunner]"

    def __init__(self, weights: "ModelWeights", limits: "EngineLimits", settings: DeviceSettings, verbose: bool):
        self._model, self._verbose = (weights, limits, settings), verbose

    @staticmethod
    def suits(settings: DeviceSettings) -> bool:
        """A GPU's context and stream belong to the thread that runs the steps, so that thread must load."""
        return settings.hardware.device == "cpu" and not settings.assigned.ranks

    @staticmethod
    def claim() -> "EarlyLoad | None":
        """Returns the load that was started in this process, if there is one."""
        return _unclaimed.pop() if _unclaimed else None

    def start(self) -> None:
        start_logging(self._verbose)
        self.runner, has_clock = Future(), threading.Event()
        threading.Thread(target=self._load, args=(has_clock,), name="early-load", daemon=True).start()
        has_clock.wait()
        _unclaimed.append(self)

    def _load(self, has_clock: threading.Event) -> None:
        if sys.platform == "linux":  # no other system forks its workers, so none loads early
            self.clock = time.pthread_getcpuclockid(threading.get_ident())
        has_clock.set()
        try:
            with rare_collections():
                from warmslot.loading.builder import load_runner

                runner = load_runner(*self._model)
            self.runner.set_result(runner)
        except BaseException as error:
            self.runner.set_exception(error)
