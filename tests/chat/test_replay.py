import shutil
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from tests.chat.support import QUESTION, TOOLS
from warmslot.chat.replay import KeptCall, KeptReply, ReplyMemory, new_reply_id
from warmslot.chat.reply_file import ReplyFile
from warmslot.chat.store import Store
from warmslot.chat.turns import Call, Turn

REPLY_ID = "ws" + "0123456789ab" * 2
REPLY = KeptReply("as generated", "On it.", "Hm.", [KeptCall("edit", '{"text" : "a", "spans": [1.0]}', "ownid0000")])
CALL = Call(f"call_{REPLY_ID}0", "edit", {"spans": [1], "text": "a"})
TURN = Turn("assistant", "On it.", "Hm.", (CALL,))


def recall(memory, turn=TURN, tenant=b"a"):
    return memory.recall(tenant, [QUESTION, turn, Turn("tool", "Done.", call_id=CALL.id)], TOOLS)


def remembering(folder=""):
    memory = ReplyMemory("template", str(folder))
    memory.keep(b"a", REPLY_ID, REPLY)
    return memory


def with_arguments(**arguments):
    return replace(TURN, calls=(replace(CALL, arguments=CALL.arguments | arguments),))


@pytest.mark.parametrize(
    "turn",
    [
        TURN,
        replace(TURN, reasoning=""),
        replace(TURN, content="\nOn it. "),
        replace(TURN, content="<think>\nHm.\n</think>\nOn it.", reasoning=""),
        with_arguments(everywhere=False),
    ],
)
def test_a_reply_that_is_only_written_differently_is_recognised(turn):
    (_, reply, result), lost, changed = recall(remembering(), turn)
    assert (reply.generated, result.call_id, lost, changed) == ("as generated", "ownid0000", [], [])


@pytest.mark.parametrize(
    "turn",
    [
        replace(TURN, reasoning="Other."),
        replace(TURN, content=""),
        replace(TURN, calls=(CALL, CALL)),
        replace(TURN, calls=(replace(CALL, name="read"),)),
        with_arguments(text="a "),
        with_arguments(spans=[True]),
        with_arguments(everywhere=True),
    ],
)
def test_a_changed_reply_is_the_clients(turn):
    (_, reply, result), lost, changed = recall(remembering(), turn)
    assert (reply, result.call_id, lost, changed) == (turn, CALL.id, [], [1])


def test_a_reply_is_recalled_once():
    turns = remembering().recall(b"a", [TURN] * 3, TOOLS).turns
    assert [turn.generated for turn in turns] == ["as generated", None, None]


def test_another_tenants_reply_is_lost_and_a_foreign_id_is_not(tmp_path):
    memory = remembering(tmp_path)
    memory.file.close()
    assert recall(ReplyMemory("template", str(tmp_path)), tenant=b"b").lost == [1]
    assert recall(remembering(), tenant=b"b").lost == [1]
    assert recall(remembering(), replace(TURN, calls=(replace(CALL, id="call_1"),))).lost == []
    assert new_reply_id() != new_reply_id()


def test_the_file_serves_a_later_server_with_the_same_template(tmp_path):
    memory = remembering(tmp_path)
    memory.file.close()
    assert stat.S_IMODE(memory.file.path.stat().st_mode) == 0o600
    assert recall(ReplyMemory("template", str(tmp_path))).turns[1].generated == "as generated"
    assert recall(ReplyMemory("another", str(tmp_path))).lost == [1]


def test_a_file_of_version_1_opens(tmp_path):
    shutil.copy(Path(__file__).with_name("fixtures") / "warmslot-replies-v1.sqlite", tmp_path)
    assert recall(ReplyMemory("template", str(tmp_path))).turns[1].generated == "as generated"


def test_a_damaged_file_costs_its_replies_and_is_made_anew(tmp_path, caplog):
    memory = ReplyMemory("template", str(tmp_path))
    memory.file.path.write_bytes(b"not a database" * 100)
    assert recall(memory).lost == [1]
    assert "cannot use" in caplog.text
    remembering(tmp_path).file.close()
    assert recall(memory).lost == []


def test_a_folder_that_cannot_be_written_leaves_the_memory_working(tmp_path, caplog):
    (tmp_path / "file").touch()
    memory = remembering(tmp_path / "file")
    memory.file.close()
    assert "cannot use" in caplog.text
    assert memory.recall(b"a", [replace(TURN, calls=(CALL,))], TOOLS).turns[0].generated == "as generated"


def test_the_file_drops_the_oldest_replies_at_its_limit(tmp_path):
    file = ReplyFile(str(tmp_path), limit_bytes=100_000)
    keys = [b"%d" % number for number in range(100)]
    for key in keys:
        file.write({key: bytes(5000)})
    file.close()
    kept = list(file.read(keys))
    assert 10 < len(kept) <= 20
    assert kept == keys[-len(kept) :]
    assert file.path.stat().st_size < 120_000


def test_a_store_evicts_the_least_recently_used_and_holds_a_tenant_to_half():
    store, value = Store(80_000), bytes(8_976)  # with its overhead, an eighth
    store.put(b"quiet", "only", value)
    for number in range(20):
        store.put(b"busy", str(number), value)
        store.get(b"busy", "0")
    assert [number for number in range(20) if store.get(b"busy", str(number))] == [0, 17, 18, 19]
    assert (store.get(b"quiet", "only"), store.get(b"busy", "only")) == (value, None)
    for number in range(8):
        store.put(b"%d" % number, "one", value)
    assert store.get(b"quiet", "only") is None
    store.put(b"huge", "one", bytes(50_000))
    assert (store.get(b"huge", "one"), store.get(b"0", "one")) == (None, value)
