import pytest

from tests.engine.rig import SteadyPacer
from warmslot.loading import builder


@pytest.fixture
def free_drafts(monkeypatch):
    """Engines that are loaded in this process draft whatever the clock says."""
    monkeypatch.setattr(builder, "Pacer", lambda *_: SteadyPacer())
