import pytest

from tests.engine.rig import SteadyPacer
from warmslot.engine import loading


@pytest.fixture
def free_drafts(monkeypatch):
    """Engines that are loaded in this process draft whatever the clock says."""
    monkeypatch.setattr(loading, "Pacer", lambda *_: SteadyPacer())
