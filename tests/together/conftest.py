import pytest

from tests.engine.rig import SteadyBudget
from warmslot.loading import builder


@pytest.fixture
def free_drafts(monkeypatch):
    """Engines that are loaded in this process draft whatever the clock says."""
    monkeypatch.setattr(builder, "StepBudget", lambda *_: SteadyBudget())
