import threading
from contextlib import closing

import pytest

from tests.engine.test_guidance import VOCABULARY, guided
from warmslot.structured import manager
from warmslot.structured.grammar_state import QUICK_S, GrammarState


@pytest.mark.parametrize(("last_work_s", "is_quick"), [(QUICK_S / 2, True), (QUICK_S * 2, False)])
def test_only_a_quick_grammar_is_waited_for_and_gets_drafts(monkeypatch, last_work_s, is_quick):
    released = threading.Event()
    monkeypatch.setattr(manager, "PATIENCE_S", 60)
    monkeypatch.setattr(GrammarState, "work", lambda state: released.wait(0.05 if is_quick else 10))
    with closing(manager.GrammarManager(VOCABULARY, 1, lambda: None)) as grammars:
        state = grammars.grammar_state_for(guided("/[a-z]+/"), is_alone=False)
        state.last_work_s = last_work_s
        grammars.compute_masks([state])
        released.set()
    assert state.is_busy != is_quick
    grammars.compute_masks([state])
    assert not state.is_busy
    assert state.can_check_draft == is_quick
