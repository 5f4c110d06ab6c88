import copy
import datetime
import decimal
import json
import pathlib
from typing import Literal

import pydantic
import pytest

from tests.structured.support import matches
from warmslot.errors import InvalidRequestError
from warmslot.structured.rules import json_rule
from warmslot.structured.schemas import MAX_SCHEMA_DEPTH, MAX_SCHEMA_VALUES


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    title: str = pydantic.Field(description="its name is also a keyword's")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    since: datetime.date
    path: pathlib.Path
    rent: decimal.Decimal
    rooms: dict[Literal["hall", "attic"], int]


HOME = {
    "pet": {"kind": "dog", "friend": {"kind": "dog", "friend": None}},
    "since": "2024-02-29",
    "path": "/é",
    "rent": 1.5,
    "rooms": {"attic": 1},
}
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "mail": {"type": "string", "format": "email", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$"},
        "copy": {"$ref": "#/properties/mail"},
        "pair": {"type": "array", "minItems": 2, "maxItems": 2, "items": [{"type": "string"}, {"type": "number"}]},
        "maybe": {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        "tags": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
        "count": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    },
    "additionalProperties": False,
}
PERSON = {"mail": "a@b.org", "copy": "c@d.org", "pair": ["a", 1], "maybe": True, "tags": {"x": None}, "count": -7}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "value", "faults"),
    [
        (
            Home.model_json_schema(),
            HOME,
            {"pet": {"kind": "cat"}, "since": "2024-13-01", "path": 1, "rooms": {"shed": 1}, "other": 1},
        ),
        (ZOD, PERSON, {"mail": "a", "copy": "c", "pair": [1, "a"], "maybe": 1, "tags": {"x": 1}, "count": 0.5}),
    ],
    ids=["pydantic", "zod"],
)
def test_generated_schemas(schema, value, faults, strict):
    original = copy.deepcopy(schema)
    rule = json_rule(schema, strict=strict)
    assert schema == original
    for style in {}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}, {"ensure_ascii": False}:
        assert matches(rule, json.dumps(value, **style))
    assert not [key for key, fault in faults.items() if matches(rule, json.dumps(value | {key: fault}))]


@pytest.mark.parametrize("space", [" " * 5, "\n" * 3, "\n" + " " * 81, "\n \n "])
def test_whitespace_is_bounded(space):
    assert not matches(json_rule({"type": "object"}, strict=False), f"{{{space}}}")


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [({"uniqueItems": True}, [1, 1], "uniqueItems"), ({"pattern": "^(?!a)"}, "a", "look-around")],
)
def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(schema, value, cause):
    assert matches(json_rule(schema, strict=False), json.dumps(value))
    with pytest.raises(InvalidRequestError, match=cause):
        matches(json_rule(schema, strict=True), "")


@pytest.mark.parametrize(
    "rest",
    [
        {"additionalProperties": True},
        {"required": ["b"]},
        {"allOf": [{"properties": {"b": {}}}]},
        {"anyOf": [{"properties": {"b": {}}}]},
        {"$ref": "#/$defs/b", "$defs": {"b": {"properties": {"b": {}}}}},
    ],
)
def test_an_object_has_unlisted_keys_only_where_its_schema_may_need_them(rest):
    listed = {"type": "object", "properties": {"a": {}}}
    assert not matches(json_rule(listed, strict=True), '{"a": 1, "b": 2}')
    assert matches(json_rule(listed | rest, strict=True), '{"a": 1, "b": 2}')


def test_descriptions_stay_out_of_the_grammar():
    schema = {"properties": {"description": {"description": "x" * 10**6, "const": {"title": 1}}}}
    rule = json_rule(schema, strict=True)
    assert len(rule) < 1000 and matches(rule, '{"description": {"title": 1}}')


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


ENDLESS = {"type": "object", "properties": {"next": {"$ref": "#/$defs/link"}}, "required": ["next"]}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"enum": list(range(MAX_SCHEMA_VALUES))}, "too large"),
        (nested(MAX_SCHEMA_DEPTH), "levels deep"),
        ({"$ref": "#"}, "contains itself"),
        ({"$id": "urn:loop", "$ref": "urn:loop#"}, "contains itself"),
        ({"$ref": "#/$defs/link", "$defs": {"link": ENDLESS}}, "contains itself"),
        ({"type": "integer", "minimum": 5, "maximum": 3}, r"minimum \(5\) is greater than maximum"),
        ({"$ref": "#/$defs/none"}, "/\\$defs/none"),
        ({"type": "strng"}, "strng"),
    ],
)
def test_refusals_name_the_cause(schema, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        matches(json_rule(schema, strict=False), "")


def test_the_deepest_schema_compiles():
    assert matches(json_rule(nested(MAX_SCHEMA_DEPTH - 1), strict=True), "[[]]")


def test_keywords_of_any_type_raise_nothing_else():
    keys = ["properties", "required", "items", "anyOf", "allOf", "$ref", "$defs", "format", "pattern", "not", "type"]
    keys += ["propertyNames", "minimum", "minItems", "$schema", "additionalProperties", "x-guidance"]
    refused = 0
    for key in keys:
        for value in None, True, 1, "a", [], [[]], [{}], {}, {"enum": 1}, {"enum": [[]]}:
            try:
                matches(json_rule({"type": "object", "properties": {"a": {}}, key: value}, strict=False), "")
            except InvalidRequestError:
                refused += 1
    assert refused > len(keys)
