"""Slot files, and what /slots shows to whom."""

import json
import select

import pytest

from tests.http.wire import (
    CRAMPED_KEYS,
    ENDLESS,
    connect,
    fresh_salt,
    head,
    key,
    post,
    random_tokens,
    response,
    sampled,
    wait_for_decoding,
    wait_for_idle,
)

OTHER_KEY = key(CRAMPED_KEYS[1])


def held_tokens(server, query="", headers=None):
    return [slot["n_prompt_tokens"] for slot in server.call(f"/slots{query}", headers=headers)[1]]


def test_save_erase_and_restore(cramped, slot_folder):
    body = {"prompt": random_tokens("saved", 90), "seed": 1, "n_predict": 5, "ignore_eos": True, "id_slot": 1}
    cold, _ = sampled(cramped, body)
    saved = cramped.json("/slots/1?action=save", {"filename": "chat é.bin"})
    (file,) = slot_folder.rglob("chat é.bin")
    assert saved.pop("timings")["save_ms"] > 0
    assert saved == {"id_slot": 1, "filename": "chat é.bin", "n_saved": 94, "n_written": file.stat().st_size}

    assert cramped.call("/slots/1?action=erase", method="POST") == (200, {"id_slot": 1, "n_erased": 94})
    assert held_tokens(cramped)[1] == 0
    assert sampled(cramped, body) == (cold, 0)
    cramped.json("/slots/1?action=erase", {})

    restored = cramped.json("/slots/0?action=restore", {"filename": "chat é.bin"})
    assert restored.pop("timings")["restore_ms"] > 0
    assert restored == {"id_slot": 0, "filename": "chat é.bin", "n_restored": 94, "n_read": file.stat().st_size}
    assert held_tokens(cramped) == [94, 0]
    assert sampled(cramped, body) == (cold, 89)

    cramped.json("/slots/0?action=erase", {})
    cramped.json("/slots/1?action=erase", {})
    file.write_bytes(file.read_bytes()[:-1000])
    status, refusal = cramped.call("/slots/0?action=restore", {"filename": "chat é.bin"})
    assert (status, refusal["error"]["type"]) == (400, "invalid_request_error")
    assert sampled(cramped, body)[0] == cold


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/slots/2?action=erase", {}, "Invalid slot ID"),
        ("/slots/-1?action=erase", {}, "Invalid slot ID"),
        ("/slots/one?action=save", {"filename": "a"}, "Invalid slot ID"),
        ("/slots/0", {}, "Invalid action"),
        ("/slots/0?action=load", {"filename": "a"}, "Invalid action"),
        ("/slots/0?action=restore", {"filename": "absent"}, "absent"),
        ("/slots/0?action=erase&cache_salt=a", {"cache_salt": "b"}, "cache_salt"),
        ("/slots/0?action=erase&cache_salt=a&cache_salt=b", {}, "cache_salt"),
        pytest.param(f"/slots/0?action=erase&cache_salt={'a' * 1025}", {}, "cache_salt", id="long salt"),
        ("/slots/0?action=save", {}, "filename"),
        *(
            ("/slots/0?action=save", {"filename": name}, "filename")
            for name in (5, "../a", "a/b", "..", "a\0", "a" * 300)
        ),
    ],
)
def test_a_bad_slot_action_names_the_cause_and_writes_nothing(cramped, slot_folder, path, body, words):
    files = {file for file in slot_folder.parent.rglob("*") if "disk" not in file.parts and file.is_file()}
    status, refusal = cramped.call(path, body)
    assert (status, refusal["error"]["type"]) == (400, "invalid_request_error")
    assert words in refusal["error"]["message"]
    assert {file for file in slot_folder.parent.rglob("*") if "disk" not in file.parts and file.is_file()} == files


def test_slot_actions_need_their_flag(tiny):
    status, refusal = tiny.call("/slots/0?action=erase", {})
    assert (status, refusal["error"]["type"]) == (501, "not_supported_error")
    assert "--slot-save-path" in refusal["error"]["message"]


def test_another_tenant_can_neither_see_nor_save_nor_erase_nor_restore(cramped):
    salt = fresh_salt()
    query = f"?cache_salt={salt['cache_salt']}"
    body = {"prompt": random_tokens("private", 70), "n_predict": 1, "seed": 2, "id_slot": 0} | salt
    cold, _ = sampled(cramped, body)
    assert cramped.json("/slots/0?action=save", {"filename": "mine"} | salt)["n_saved"] == 70
    for headers, its_salt in (
        (OTHER_KEY, salt),
        (cramped.headers, {"cache_salt": ""}),
        (cramped.headers, fresh_salt()),
    ):
        slot = cramped.call(f"/slots?cache_salt={its_salt['cache_salt']}", headers=headers)[1][0]
        assert slot == {
            "id": 0,
            "n_ctx": slot["n_ctx"],
            "speculative": False,
            "is_processing": False,
            "n_prompt_tokens": 0,
        }
        file = {"filename": "mine"} | its_salt
        assert cramped.call("/slots/0?action=restore", file, headers=headers)[0] == 400
        assert cramped.call("/slots/0?action=save", file, headers=headers)[1]["n_saved"] == 0
        assert cramped.call("/slots/0?action=erase", its_salt, headers=headers)[1]["n_erased"] == 0
    assert held_tokens(cramped, query)[0] == 70
    assert sampled(cramped, body) == (cold, 69)
    assert cramped.json(f"/slots/1{query}&action=restore", {"filename": "mine"})["n_restored"] == 70


def test_a_salt_in_the_url_holds_for_generation_too(cramped):
    salt = fresh_salt()
    body = {"prompt": random_tokens("url", 20), "n_predict": 1}
    cramped.json(f"/completion?cache_salt={salt['cache_salt']}", body)
    assert [sampled(cramped, body | its_salt)[1] for its_salt in ({}, salt)] == [0, 19]


def test_erase_takes_an_empty_chunked_body(cramped):
    with connect(cramped) as connection:
        connection.sendall(head(cramped, "/slots/0?action=erase", {"Transfer-Encoding": "chunked"}) + b"0\r\n\r\n")
        assert "n_erased" in json.load(response(connection))


def test_an_action_waits_for_a_busy_slot_and_cancels_nothing(cramped):
    with post(cramped, "/completion", ENDLESS | {"id_slot": 0}) as running:
        (before,) = wait_for_decoding(cramped)
        hidden = cramped.call("/slots", headers=OTHER_KEY)[1][0]
        assert (hidden["is_processing"], hidden["n_prompt_tokens"], "params" in hidden) == (True, 0, False)
        with post(cramped, "/slots/0?action=erase", {}) as erasing:
            cramped.json("/completion", {"prompt": "a", "n_predict": 4, "id_slot": 1})
            assert [slot["id_task"] for slot in wait_for_decoding(cramped)] == [before["id_task"]]
            assert select.select([erasing], [], [], 0)[0] == []
            running.close()
            assert json.load(response(erasing)) == {"id_slot": 0, "n_erased": 0}
    wait_for_idle(cramped)
