"""`warmslot batch`, as a process."""

import io
import json
import resource
import select
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.cli.test_serve import error_line, warmslot
from tests.server import wait_until
from warmslot.batch import requests
from warmslot.batch.command import _send_all
from warmslot.batch.provenance import MadeBy
from warmslot.batch.requests import read_lines
from warmslot.batch.results import Results
from warmslot.errors import StartupError, WarmslotError


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def results_in(path):
    return [json.loads(each) for each in path.read_text().splitlines()]


def lines_of(*texts):
    return read_lines(io.BytesIO("\n".join(texts).encode()))


def resumed(path, lines):
    results = Results(path, lines)
    results.require_same_maker({kind: MadeBy("model", kind, {}) for kind in ("chat", "completion")}, ())
    results.resume(256)
    return results


@pytest.mark.slow
def test_a_killed_batch_goes_on_with_no_result_lost_or_doubled(model, server, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    bodies = {f"é{n}": {"prompt": f"{n % 3} " * 100 + str(n), "seed": n, "top_k": 7} for n in range(60)}
    good = [line(name, max_tokens=200, ignore_eos=True, stream=True, **body) for name, body in bodies.items()]
    chat = line("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
    bad = ["{broken", "", line("é0", prompt="again"), line("url", "/slots/0"), line("field", prompt="a", n=-1)]
    source.write_bytes("\r\n".join(["\ufeff" + good[0], *bad, chat, *good[1:]]).encode())
    command = "batch", source, target, "-m", model, "-np", 2, "-c", 1024, "-t", 1

    with subprocess.Popen([sys.executable, "-m", "warmslot", *map(str, command)], stderr=subprocess.DEVNULL) as first:
        try:
            wait_until(lambda: target.exists() and target.read_bytes().count(b"\n") > 10, 300)
            first.send_signal(19)  # SIGSTOP
            assert "another batch is writing" in error_line(*command)
        finally:
            first.kill()
    whole = target.read_bytes().rpartition(b"\n")[0]
    assert whole.count(b"\n") < 60
    target.write_bytes(whole[:-20])  # as if in mid-write

    finished = warmslot(*command)
    assert finished.returncode == 0 and "100% of 65 lines" in finished.stderr and "of which 4 failed" in finished.stderr
    results = results_in(target)
    faults = {each["error"]["line"]: each["error"]["message"] for each in results if each["error"]}
    assert len({each["id"] for each in results}) == len(results) == 65 and faults.keys() == {2, 4, 5, 6}
    assert "malformed" in faults[2] and faults[4] == "line 4: line 1 has the same custom_id" and "/slots" in faults[5]
    answers = {each["custom_id"]: each["response"]["body"] for each in results if not each["error"]}
    assert answers.keys() == {*bodies, "chat"} and answers.pop("chat")["object"] == "chat.completion"
    expected = server.json("/v1/completions", bodies["é59"] | {"max_tokens": 200, "ignore_eos": True})
    assert answers["é59"]["choices"] == expected["choices"]
    assert sum(each["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64 for each in answers.values()) >= 54


def test_bad_arguments_are_one_line_and_spoil_no_file(tmp_path):
    (source := tmp_path / "in.jsonl").write_text(text := line("a", prompt="a") + "\n")
    (notes := tmp_path / "notes").write_text("mine")
    assert "input and the output first" in error_line("batch", source, "-m", "x")
    assert "gone: No such file" in error_line("batch", tmp_path / "gone", tmp_path / "out")
    assert "same file" in error_line("batch", source, source)
    assert "no result of a batch" in error_line("batch", source, notes)
    assert (source.read_text(), notes.read_text()) == (text, "mine") and not (tmp_path / "out").exists()


def test_an_empty_key_variable_stops_a_server_but_not_a_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "")
    assert "LLAMA_API_KEY" in error_line("serve", "--port", 0, "-m", tmp_path / "gone.gguf")
    assert "gone.jsonl" in error_line("batch", tmp_path / "gone.jsonl", tmp_path / "out.jsonl")


def test_a_batch_that_is_stopped_in_a_download_does_not_report_success(tmp_path, silent_hub):
    (source := tmp_path / "in.jsonl").write_text(line("a", prompt="a"))
    command = sys.executable, "-m", "warmslot", "batch", source, tmp_path / "out", "-m", "some/model"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            assert select.select([silent_hub], [], [], 60)[0]
        finally:
            process.terminate()
    assert process.returncode == 1


def test_a_result_without_a_line_end_gets_one_before_the_next(tmp_path):
    first, second = lines = lines_of(line("a", prompt="a"), line("b", prompt="b"))
    with closing(resumed(path := tmp_path / "out", lines)) as results:
        results.add(first, 200, b"{}")
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().rstrip())
    with closing(resumed(path, lines)) as results:
        results.add(second, 200, b"{}")
    with closing(resumed(path, lines)) as results:
        assert results.done == {first.id, second.id}


def test_a_rewrite_that_runs_out_of_space_leaves_the_output_whole_and_no_copy(tmp_path):
    good, bad = lines = lines_of(line("a", prompt="a"), line("b", n=-1))
    with closing(resumed(path := tmp_path / "out", lines)) as results:
        results.add(bad, 400, b'{"error":{"message":"no"}}')
        results.add(good, 200, b"{}")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="File too large"), closing(Results(path, lines)) as results:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
        try:
            results.resume(256)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


async def test_a_deleted_socket_is_named_and_costs_no_line(tmp_path):
    file = io.BytesIO(line("a", prompt="a").encode())
    with closing(resumed(tmp_path / "out", lines := read_lines(file))) as results:
        with pytest.raises(WarmslotError, match=r"gone\.sock.*the same command goes on"):
            await _send_all(file, lines, results, "gone.sock", SimpleNamespace(slot_count=1))
        assert not results.done


def test_prompts_that_start_alike_run_next_to_each_other():
    texts = [
        line(str(n), prompt=system * 600 + topic * 600 + str(n))
        for n, (system, topic) in enumerate(["ax", "bx", "ay"] * 3)
    ]
    kinds = [int(each.custom_id) % 3 for each in sorted(lines_of(*texts), key=lambda each: each.order)]
    assert [len(set(kinds[start : start + 3])) for start in (0, 3, 6)] == [1, 1, 1] and kinds[3] != 1


def test_lines_too_long_too_deep_or_not_utf8_fail_alone(monkeypatch):
    monkeypatch.setattr(requests, "MAX_LINE_BYTES", 1 << 20)
    deep = line("deep")[:-3] + '{"a":' + "[" * 200_000
    texts = [
        line("long", prompt="a" * (3 << 20)).encode(),
        deep.encode(),
        line("é").encode("latin-1"),
        line("ok").encode(),
    ]
    long, deep, latin, good = read_lines(io.BytesIO(b"\n".join(texts)))
    assert "longer than 1 MiB" in long.fault and "recursion" in deep.fault and "utf-8" in latin.fault
    assert (good.number, good.fault) == (4, "")


def test_an_edited_input_keeps_its_results_and_runs_what_was_mended(tmp_path):
    first, second, third = lines_of(line("a", prompt="a"), line("b", n=-1), line("c", prompt="c"))
    results, refusal = resumed(path := tmp_path / "out", [first, second, third]), b'{"error":{"message":"no"}}'
    for each, status in (first, 200), (second, 400), (third, 500):
        results.add(each, status, refusal)
    results.close()
    (results := resumed(path, lines_of("", line("b", n=1), line("a", prompt="a"), line("c", prompt="c")))).close()
    assert results.done == {first.id} and [each["custom_id"] for each in results_in(path)] == ["a"]
    with pytest.raises(StartupError, match="line 1 of the input has changed"):
        Results(path, lines_of(line("a", prompt="other")))


def test_an_input_that_changes_during_the_run_stops_it():
    (first,) = lines_of(line("a", prompt="one"))
    with pytest.raises(WarmslotError, match="line 1 of the input has changed during the run"):
        requests.request_at(io.BytesIO(line("a", prompt="two").encode()), first)


def test_a_correction_above_an_answered_line_gives_it_no_second_result(tmp_path):
    old, target = line("a", prompt="one"), tmp_path / "out.jsonl"
    with closing(resumed(target, lines := lines_of(old))) as results:
        results.add(lines[0], 200, b"{}")
    with pytest.raises(StartupError, match="line 1 of the input has changed since it got the result"):
        Results(target, lines_of(line("a", prompt="two"), old))
