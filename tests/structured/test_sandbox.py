from contextlib import closing

import psutil
import pytest

from tests.structured.support import BYTES
from warmslot.api.pipeline.constraints import check_flags
from warmslot.errors import StartupError
from warmslot.requests import Grammar
from warmslot.settings import Settings
from warmslot.structured import sandbox
from warmslot.structured.rules import json_rule

GOOD = Grammar('start: "a" "b"')


@pytest.fixture
def process():
    before = set(psutil.Process().children())
    with closing(sandbox.GrammarSandbox(BYTES)) as process:
        yield process
    assert set(psutil.Process().children()) <= before


def chain(links):
    definitions = {str(link): {"items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(links)} | {str(links): {}}
    return Grammar("start: " + json_rule({"$ref": "#/$defs/0", "$defs": definitions}, strict=True))


def test_a_grammar_that_overflows_the_stack_costs_only_the_process(process):
    assert process.find_error(chain(200)) == ""
    assert "too long a chain of references" in process.find_error(chain(5000))
    assert process.find_error(GOOD) == ""


def test_compiling_is_cut_short(process):
    """Folding the case of all of Unicode takes milliseconds, and none of llguidance's own limits counts them."""
    pattern = r"[\x00-\x{10ffff}]" * 50_000
    assert "did not compile in" in process.find_error(Grammar(f"start: /(?i){pattern}/"))
    assert process.find_error(GOOD) == ""


def test_a_prefix_must_match_and_a_first_token_exist(process):
    assert process.find_error(GOOD._replace(prefix="a")) == ""
    assert "does not match the grammar, from 'c' on" in process.find_error(GOOD._replace(prefix="ac"))
    assert "no token is allowed" in process.find_error(Grammar('start: start "a"'))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"grammar": "root ::= a"}, "--grammar: .* a is not defined"),
        ({"json_schema": {"enum": []}}, "--json-schema: .*Unsatisfiable"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "conflict"),
    ],
)
def test_a_bad_flag_stops_the_start(flags, cause):
    with pytest.raises(StartupError, match=cause):
        check_flags(Settings.of(**flags).defaults, BYTES)
