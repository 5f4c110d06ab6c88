"""How the comparisons with llama.cpp and ik_llama.cpp get from runs to ratios and tables."""

import pytest

from benchmarks.comparison.results import OURS, add_result, lead, read_results
from benchmarks.comparison.tables import server_table, type_table
from benchmarks.comparison.turns import in_turns
from benchmarks.report import PAGE, with_block
from warmslot.bench.endpoint import BenchError, Stream
from warmslot.bench.workloads import check_work

RATES = {OURS: [30, 24, 36], "llama.cpp -fa on": [10], "llama.cpp -fa off": [12], "ik_llama.cpp -rtr": [20, 18, 24]}


def test_the_ratio_is_to_the_fastest_flags_of_the_fastest_peer(tmp_path):
    assert lead(RATES) == (1.5, 1.0, 2.0, "ik_llama.cpp -rtr")
    add_result(path := tmp_path / "results.json", "decode", "model", RATES, 2)
    add_result(path, "prefill", "model", {OURS: [200], "llama.cpp -fa on": [400]}, 2)
    assert server_table(read_results(path)).splitlines()[2:] == [
        "| model | `decode` | 30.0 | 12.0 | 20.0 | 1.50x (1.00 to 2.00) | ik_llama.cpp `-rtr` |",
        "|  | `prefill` | 200 | 400 |  | 0.50x (0.50 to 0.50) | llama.cpp `-fa on` |",
    ]


def test_a_peer_that_lacks_a_type_is_named(tmp_path):
    rates = {OURS: [3], "llama.cpp -fa 1": [2]}
    failures = {"ik_llama.cpp -rtr 0": "unknown type", "ik_llama.cpp -rtr 1": "unknown type"}
    figures = {"memory_bytes": 102, "file_bytes": 100, "decode": rates, "prefill": rates, "failures": failures}
    add_result(path := tmp_path / "results.json", "type_speed", "NVFP4", figures, 2)
    add_result(path, "type_precision", "NVFP4", {OURS: 0.09, "llama.cpp": 0.1, "share": 0.79}, 2)
    assert type_table(read_results(path)).splitlines()[2:] == [
        "| NVFP4 | 1.020x | 3.0 | 1.50x | 3.0 | 1.50x | 90.00 | 0.90x | 79% |",
        "",
        "ik_llama.cpp does not run NVFP4.",
    ]


@pytest.mark.parametrize("content", ["{", "[]", '{"version": 0}'])
def test_another_file_is_not_overwritten(tmp_path, content):
    (path := tmp_path / "results.json").write_text(content)
    with pytest.raises(BenchError, match=r"results\.json is not"):
        add_result(path, "decode", "model", RATES, 2)
    assert path.read_text() == content


def test_slow_flags_drop_out_and_return_if_the_leader_was_only_lucky():
    runs = {OURS: [1, 1, 1], "lucky": [20, 10, 10], "steady": [14, 14], "slow": [5]}
    assert in_turns({label: iter(rates).__next__ for label, rates in runs.items()}, 3) == runs


@pytest.mark.parametrize("name", ["servers", "types"])
def test_the_page_has_one_place_for_each_table(name):
    once = with_block(PAGE.read_text(encoding="utf-8"), name, "| first table |")
    twice = with_block(once, name, "| second table |")
    assert once != twice == once.replace("| first table |", "| second table |")


def test_the_first_token_of_a_stream_without_counts_is_timed():
    stream = Stream(sent_s=0)
    stream.receive(b'HTTP/1.1 200 OK\r\n\r\ndata: {"content":"a","stop":false')
    assert not stream.first_s
    stream.receive(b',"id_slot":0}\n\ndata: {"content":"b","stop":false,"id_slot":0}\n\n')
    stream.receive(b'data: {"stop":true,"tokens_predicted":9}\n\n')
    assert stream.first_tokens == 2


def test_a_cached_prompt_is_checked_by_the_length_of_the_context():
    body = {"prompt": [5] * 100, "n_predict": 8, "cache_prompt": True}
    check_work(body, {"prompt_n": 1, "predicted_n": 8, "n_past": 107})
    with pytest.raises(BenchError, match="computed 50 of"):
        check_work(body, {"prompt_n": 1, "predicted_n": 8, "n_past": 57})
