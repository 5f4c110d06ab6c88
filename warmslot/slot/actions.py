"""Saving a slot to a file, and erasing it."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from warmslot.cache.disk.slot_files import write_slot_file
from warmslot.cache.hashes import TOKEN_BYTES, before_pictures
from warmslot.cache.messages import Save
from warmslot.engine.commands import Desk
from warmslot.engine.leases import Lease
from warmslot.errors import GenerationError, InvalidRequestError, WarmslotError
from warmslot.kernels.paging import pages_for
from warmslot.scheduler.messages import Done, Errand, Loss
from warmslot.slot.calls import CacheFacts, Call, Lane, Procedure, call


def run_errand(lane: Lane, facts: CacheFacts, lease: Lease, errand: Errand, is_wanted: Callable[[], bool]) -> Procedure:
    """A cancelled save leaves the old file as it was. An erase goes through, since the scheduler has counted on it."""
    news: Done | Loss = Done(errand.id, len(errand.held_tokens(facts.context_tokens)) // TOKEN_BYTES)
    try:
        if errand.action == "save":
            news = yield from _save(lane, facts, lease, errand, is_wanted)
        elif errand.action == "clear":
            yield call(Desk.end, lease, 0)
        elif errand.tokens:
            yield call(Desk.erase, lease, errand.tenant, errand.tokens)
            if lane.store is not None:
                lane.store.forget(facts.identity.root(errand.tenant), errand.tokens)
    except WarmslotError as error:
        news = Loss(errand.id, str(error), isinstance(error, InvalidRequestError))
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else repr(error)
        news = Loss(errand.id, f"cannot {errand.action} slot {lease.slot_id}: {cause}")
    yield call(Desk.report, news)


def _save(
    lane: Lane, facts: CacheFacts, lease: Lease, errand: Errand, is_wanted: Callable[[], bool]
) -> Generator[Call, Any, Done]:
    def require_wanted() -> None:
        if not is_wanted():
            raise GenerationError("the save was cancelled")

    def images(save: Save) -> Iterator[memoryview]:
        pages = range(pages_for(len(save.tokens) // TOKEN_BYTES))
        batch_pages = facts.batch_pages(lane.buffer)
        for start in range(0, len(pages), batch_pages):
            batch = list(pages[start : start + batch_pages])
            yield from (exported := lane.ask(call(Desk.export, save.id, batch)))
            require_wanted()
            if len(exported) < len(batch):
                return

    def checkpoints(save: Save | None) -> Iterator[tuple[int, list[memoryview]]]:
        for position in save.checkpoints if save else ():
            if save and (parts := lane.ask(call(Desk.export_checkpoint, save.id, position))):
                yield position, parts
            require_wanted()

    assert errand.path
    require_wanted()
    packed = errand.held_tokens(facts.context_tokens)[: (facts.context_tokens - 1) * TOKEN_BYTES]  # the longest prompt
    packed = before_pictures(packed)  # a restore could not compute their tokens
    save = (yield call(Desk.save_slot, lease, errand.tenant, packed)) if packed else None
    failure = None
    try:
        require_wanted()
        contents = images(save) if save else (), checkpoints(save) if facts.state_bytes else None
        size = write_slot_file(errand.path, facts.identity, packed, facts.token_bytes, *contents)
    except Exception as error:  # a `finally` that yields would break closing the generator
        failure = error
    if save:
        yield call(Desk.finish_save, save.id, False)  # not in the disk tier
    if failure:
        raise failure
    return Done(errand.id, len(packed) // TOKEN_BYTES, size)
