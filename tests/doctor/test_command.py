"""`warmslot doctor`."""

import asyncio
import json
import re

import pytest

from warmslot.doctor import command, record
from warmslot.doctor.serving import Reply, check_replies
from warmslot.errors import WarmslotError
from warmslot.kernels.reference import comparisons


@pytest.mark.slow
def test_it_checks_a_whole_server(python):
    status, output = python("warmslot", "doctor", "--serve", "--device", "cpu")
    assert status == 0, output
    assert re.findall(r"(?m)^ok +(.*)", re.sub("server: .*\n", "", output)) == [  # its log may split a line
        "cold replies",
        "cached replies",
        "batched replies",
        "a reply after a cancel",
    ]


class FaultyRequests:
    """A server whose `wrong`th reply is off in the last bit of one logprob."""

    prompts = [[1, 2]] * 3

    def __init__(self, wrong):
        self._until_wrong = wrong

    async def reply(self, index, slot_id, cached=False):
        self._until_wrong -= 1
        return Reply([(index, -1.0, {}), (index, -1.0 - 2**-52 * (self._until_wrong == 0), {})], int(cached))

    async def cancel_midway(self, index, slot_id):
        pass


@pytest.mark.parametrize(
    ("wrong", "failing"), [(5, "cached replies"), (9, "batched replies"), (10, "a reply after a cancel")]
)
def test_the_server_check_notices_one_wrong_bit(wrong, failing):
    async def faults():
        return {name: fault async for name, fault in check_replies(FaultyRequests(wrong), 2) if fault}

    [(name, fault)] = asyncio.run(faults()).items()
    assert name == failing and fault.startswith("token 1 is")


def test_it_reports_the_hardware_and_compares_the_cpus_kernels(capsys, monkeypatch):
    few = ("core", "q8_0", "experts in q8_0", "states")  # the rest differ in their types, which tests/kernels covers
    monkeypatch.setattr(comparisons, "FEATURES", {name: comparisons.FEATURES[name] for name in few})
    command.doctor(["--device", "cpu"])
    output = capsys.readouterr().out
    assert re.match(r"CPU: \w+, \d+ cores, [\d.]+ GB", output)
    assert output.endswith(f"All {output.count('ok      ')} checks passed.\n") and "matmul" in output


def test_a_failed_check_is_an_error(monkeypatch, capsys):
    monkeypatch.setattr(command, "compare_kernels", lambda *_, **__: [("gate", ""), ("matmul", "off by 3")])
    with pytest.raises(WarmslotError, match="1 of 2 checks failed"):
        command.doctor(["--device", "cpu"])
    assert "FAILED  matmul: off by 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--compile-for sm_70", "sm_75 or newer"),
        ("--compile-for 90", "such as sm_90"),
        ("-m x", "needs --serve"),
        ("--tune", "needs --model"),
        ("--tune -m x --device cpu", "and a GPU"),
        ("--report /no/such/folder/x --serve", "not allowed with"),
        ("--kernels gate", "needs --compile-for"),
    ],
)
def test_bad_flags_are_named(line, message, capsys):
    with pytest.raises(SystemExit):
        command.doctor(line.split())
    assert message in capsys.readouterr().err


def test_a_record_that_is_damaged_or_cannot_be_written_only_costs_another_check(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fingerprint = {"version": record.FORMAT_VERSION, "driver": "580"}
    record.add(fingerprint, ["core", "q4_0"])
    record.add(fingerprint, ["states"])
    assert (
        record.read(fingerprint).features == {"core", "q4_0", "states"}
        and not record.read(fingerprint | {"driver": "590"}).features
    )
    [path] = tmp_path.rglob("*.json")
    path.write_bytes(path.read_bytes()[:9])
    assert not record.read(fingerprint).features

    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    record.add(fingerprint, ["core"])
    assert not record.read(fingerprint).features and "will run again" in caplog.text


def test_a_report_has_each_check_and_no_path(monkeypatch, tmp_path):
    fault = "OSError: '/home/ann b/x.cubin' or ~/y and /opt/z.so is 3/4 wrong"
    monkeypatch.setattr(command, "compare_kernels", lambda *_, **__: [("gate", ""), ("matmul", fault)])
    with pytest.raises(WarmslotError, match="1 of 2 checks failed"):
        command.doctor(["--device", "cpu", "--report", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    cleaned = "OSError: '<path>' or <path> and <path> is 3/4 wrong"
    assert report["checks"] == [{"name": "gate", "fault": ""}, {"name": "matmul", "fault": cleaned}]
    assert report["version"] == 1 and report["cpu"]["cores"] > 0 and "numba" in report["libraries"]


def test_a_report_that_cannot_be_written_is_refused_before_any_check(monkeypatch, tmp_path):
    monkeypatch.delattr(command, "compare_kernels")
    with pytest.raises(WarmslotError, match=r"cannot write the report to .*: No such file"):
        command.doctor(["--report", str(tmp_path / "gone" / "report.json")])
