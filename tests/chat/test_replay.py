import random
import shutil
import sqlite3
import stat
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from tests.chat.support import QUESTION, TOOLS
from warmslot.chat import reply_file
from warmslot.chat.replay import ReplyStore, StoredCall, StoredReply, new_reply_id
from warmslot.chat.reply_file import NotErasedError, ReplyFile
from warmslot.chat.tenant_cache import TenantCache
from warmslot.chat.turns import Call, Turn

REPLY_ID = "ws" + "0123456789ab" * 2
REPLY = StoredReply(
    "as generated", "On it.", "Hm.", [StoredCall("edit", '{"text" : "a", "spans": [1.0]}', "ownid0000")]
)
CALL = Call(f"call_{REPLY_ID}0", "edit", {"spans": [1], "text": "a"})
TURN = Turn("assistant", "On it.", "Hm.", (CALL,))


def replay(memory, turn=TURN, tenant=b"a"):
    return memory.replay(tenant, [QUESTION, turn, Turn("tool", "Done.", call_id=CALL.id)], TOOLS)


def store_with_reply(folder=""):
    memory = ReplyStore("template", str(folder))
    memory.put(b"a", REPLY_ID, REPLY)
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
    (_, reply, result), lost, changed = replay(store_with_reply(), turn)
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
    (_, reply, result), lost, changed = replay(store_with_reply(), turn)
    assert (reply, result.call_id, lost, changed) == (turn, CALL.id, [], [1])


def test_a_reply_is_replayed_once():
    turns = store_with_reply().replay(b"a", [TURN] * 3, TOOLS).turns
    assert [turn.generated for turn in turns] == ["as generated", None, None]


def test_another_tenants_reply_is_lost_and_a_foreign_id_is_not(tmp_path):
    memory = store_with_reply(tmp_path)
    memory.file.close()
    assert replay(ReplyStore("template", str(tmp_path)), tenant=b"b").lost == [1]
    assert replay(store_with_reply(), tenant=b"b").lost == [1]
    assert replay(store_with_reply(), replace(TURN, calls=(replace(CALL, id="call_1"),))).lost == []
    assert new_reply_id() != new_reply_id()


def test_the_file_serves_a_later_server_with_the_same_template(tmp_path):
    memory = store_with_reply(tmp_path)
    memory.file.close()
    assert stat.S_IMODE(memory.file.path.stat().st_mode) == 0o600
    assert replay(ReplyStore("template", str(tmp_path))).turns[1].generated == "as generated"
    assert replay(ReplyStore("another", str(tmp_path))).lost == [1]


def test_a_file_of_version_1_opens(tmp_path):
    shutil.copy(Path(__file__).with_name("fixtures") / "warmslot-replies-v1.sqlite", tmp_path)
    assert replay(ReplyStore("template", str(tmp_path))).turns[1].generated == "as generated"


def held_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize("template", ["template", "another"])
def test_a_forgotten_reply_is_gone_whatever_the_template_is_by_then(tmp_path, template):
    first = store_with_reply(tmp_path)
    first.file.close()
    later = ReplyStore(template, str(tmp_path))
    replay(later)
    assert (later.delete(b"b", REPLY_ID), later.delete(b"a", REPLY_ID)) == (False, True)
    assert replay(later).lost == replay(ReplyStore("template", str(tmp_path))).lost == [1]


def test_a_reply_in_a_file_of_version_1_can_be_forgotten(tmp_path):
    path = shutil.copy(Path(__file__).with_name("fixtures") / "warmslot-replies-v1.sqlite", tmp_path)
    with closing(sqlite3.connect(path)) as database:
        [(data,)] = database.execute("SELECT reply FROM replies")
    assert data in held_bytes(tmp_path)
    assert ReplyStore("template", str(tmp_path)).delete(b"a", REPLY_ID)
    assert data not in held_bytes(tmp_path)


def test_erasing_leaves_none_of_the_copies_that_earlier_writes_left_behind(tmp_path):
    file, chance = ReplyFile(str(tmp_path)), random.Random(0)
    replies = {b"%d" % number: chance.randbytes(chance.choice([200, 900, 9000])) for number in range(60)}
    with closing(sqlite3.connect(file.path)) as database, database:
        database.execute("PRAGMA secure_delete = OFF")
        database.execute("CREATE TABLE replies (key BLOB PRIMARY KEY, reply BLOB NOT NULL)")
        for _ in range(3):
            database.executemany("REPLACE INTO replies VALUES (?, ?)", chance.sample(list(replies.items()), 60))
    before = held_bytes(tmp_path)
    doubled = [key for key, data in replies.items() if before.count(data[:16]) > 1]
    assert doubled and all(file.erase(lambda _, key=key: key) for key in doubled)
    after, erased = held_bytes(tmp_path), b"".join(replies.pop(key) for key in doubled)
    assert not any(erased[at : at + 16] in after for at in range(0, len(erased) - 16, 16))
    assert file.read(list(replies)) == replies


def test_neither_a_waiting_write_nor_a_late_refresh_brings_an_erased_reply_back(tmp_path):
    file = ReplyFile(str(tmp_path))
    file.write({b"key": b"reply"})
    assert file.erase(lambda _: b"key")
    file.refresh([b"key"])
    file.close()
    assert file.read([b"key"]) == {}


def test_an_erasure_that_fails_says_so_and_can_be_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(reply_file, "_LOCK_TIMEOUT_S", 0.01)
    store_with_reply(tmp_path).file.close()
    memory = ReplyStore("template", str(tmp_path))
    with closing(sqlite3.connect(memory.file.path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(NotErasedError, match="locked"):
            memory.delete(b"a", REPLY_ID)
    assert memory.delete(b"a", REPLY_ID)


def test_an_encrypted_reply_serves_only_its_tenant_template_and_folder(tmp_path):
    memory = ReplyStore("template", str(tmp_path))
    memory.put(b"a", REPLY_ID, REPLY, on_disk=False)
    encrypted = memory.encrypt(b"a", REPLY_ID)
    assert stat.S_IMODE(memory.cipher.path.stat().st_mode) == 0o600

    def restored(text=encrypted, tenant=b"a", template="template", folder=tmp_path):
        later = ReplyStore(template, str(folder))
        later.restore(tenant, REPLY_ID, text)
        generated = replay(later, tenant=tenant).turns[1].generated
        later.file.close()
        return generated

    assert restored() == "as generated"
    assert list(tmp_path.iterdir()) == [memory.cipher.path]
    assert {restored(tenant=b"b"), restored(template="another"), restored(folder=tmp_path / "other")} == {None}
    assert {restored(encrypted[:-9]), restored(encrypted[:50] + "é" + encrypted[51:]), restored("")} == {None}
    memory.cipher.path.write_bytes(b"")
    assert restored() is None
    assert memory.cipher.path.stat().st_size == 32


def test_a_reply_that_was_encrypted_in_version_1_opens(tmp_path):
    (tmp_path / "warmslot-replies-v1.key").write_bytes(bytes(32))
    memory = ReplyStore("template", str(tmp_path))
    memory.restore(b"a", REPLY_ID, (Path(__file__).with_name("fixtures") / "sealed-reply-v1.txt").read_text().strip())
    assert replay(memory).turns[1].generated == "as generated"


def test_a_damaged_file_costs_its_replies_and_is_made_anew(tmp_path, caplog):
    memory = ReplyStore("template", str(tmp_path))
    memory.file.path.write_bytes(b"not a database" * 100)
    assert replay(memory).lost == [1]
    assert "cannot use" in caplog.text
    store_with_reply(tmp_path).file.close()
    assert replay(memory).lost == []


def test_a_folder_that_cannot_be_written_leaves_the_memory_working(tmp_path, caplog):
    (tmp_path / "file").touch()
    memory = store_with_reply(tmp_path / "file")
    memory.file.close()
    assert "cannot use" in caplog.text
    assert memory.replay(b"a", [replace(TURN, calls=(CALL,))], TOOLS).turns[0].generated == "as generated"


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
    file = ReplyFile(str(tmp_path), limit_bytes=100_000)
    file.refresh(kept[:1])
    file.write({b"new": bytes(10_000)})
    file.close()
    assert list(file.read(kept[:2])) == kept[:1]


def test_a_store_evicts_the_least_recently_used_and_holds_a_tenant_to_half():
    store, value = TenantCache(80_000), bytes(8_976)  # with its overhead, an eighth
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
