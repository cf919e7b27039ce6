"""Constrained decoding against `jsonschema`, `re` and Pydantic."""

import datetime
import enum
import ipaddress
import itertools
import json
import random
import re
import subprocess
import uuid
from contextlib import closing
from subprocess import PIPE
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field
from text_reference import train

PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))
}
JSON_TOKENS = ['{"', '":', '": "', '",', '", "', '"}', '"]', '"},', "},{", "\\n", '\\"', "a" * 40, "true"]


class Probe:
    """grammar_probe over a small vocabulary, whose tokens cut characters and span punctuation."""

    def __init__(self, build_dir, folder, family):
        tokenizer = train(family)
        tokenizer.add_tokens([*JSON_TOKENS, "<tool_call>", "</tool_call>", "你好"])
        tokenizer.save(str(folder / "tokenizer.json"))
        self.command = [build_dir / "tests" / "grammar_probe", folder]
        self.process = subprocess.Popen(self.command, stdin=PIPE, stdout=PIPE, text=True)
        self.stop = tokenizer.token_to_id("<|im_end|>")
        self.special = tokenizer.token_to_id("<|im_start|>")
        self.ids = {
            bytes(BYTE_OF[c] for c in text) if set(text) <= set(BYTE_OF) else text.encode(): id_
            for text, id_ in sorted(tokenizer.get_vocab().items())
            if not text.startswith("<|")
        }

    def ask(self, rule, **request):
        assert self.process.stdout
        print(json.dumps({"rule": rule, "stop": self.stop, **request}), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0

    def walks(self, rule, count=30):
        reply = self.ask(rule, walks=count)
        assert "error" not in reply, reply["error"]
        assert reply["walks"]
        return reply["walks"]

    def split(self, text, rng):
        """One of the ways to cut the text into tokens."""
        rest, ids = text.encode(), []
        while rest:
            size = rng.choice([n for n in range(1, min(len(rest), 40) + 1) if rest[:n] in self.ids])
            ids.append(self.ids[rest[:size]])
            rest = rest[size:]
        return ids

    def accepted(self, rule, texts):
        rng = random.Random(0)
        reply = self.ask(rule, feed=[self.split(text, rng) for text in texts])
        assert "error" not in reply, reply["error"]
        return [text for text, fed in zip(texts, reply["fed"], strict=True) if fed]


@pytest.fixture(scope="module")
def probe(build_dir, tmp_path_factory):
    with closing(Probe(build_dir, tmp_path_factory.mktemp("grammar"), "qwen2")) as running:
        yield running


@pytest.fixture
def partial(build_dir, tmp_path):
    """A probe whose vocabulary lacks some bytes."""
    with closing(Probe(build_dir, tmp_path, "smollm2")) as running:
        yield running


def dumps(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(required or properties)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


INT, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
TREE = {"$defs": {"tree": record(value=INT, next={"anyOf": [ref("tree"), NULL]})}, **ref("tree")}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)

# Each has values that it must take and values that it must not; jsonschema says which is which.
SCHEMAS: list[tuple[Any, list]] = [
    (True, [None, True, -1.5e-7, 'a"\\\n\x1f😀', [1, [2, {}]], {"a": {"b": []}}]),
    ({"type": ["string", "null"], "title": "T", "x-note": 1, "default": 3}, ["", None, 0]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["a", "ab", "你好😀", '"\n\\', "abcd", "😀"]),
    ({"type": "string", "maxLength": 45}, ["a" * 45, "a" * 46]),
    ({"type": "string", "pattern": "@+,"}, ["a@@,d", "@,", "a,", '\n@,"']),
    ({"type": "string", "pattern": r'^@|[",]$|(^\\$)'}, ["@b", "b@", 'b"', '"b', "\\", "\\\\"]),
    ({"type": "string", "pattern": r"^[^\d\s]\W\S.$"}, ["a-bc", "1-bc", "٣-bc", "aébc", "a-\xa0c"]),
    ({"pattern": "^(ab)+$", "minLength": 3, "maxLength": 7}, ["ab", "abab", "ababab", "abababab"]),
    ({"pattern": "^[a-z ]+[.]$", "maxLength": 9}, ["the cat.", "the cats.", "the catss."]),
    ({"format": "email", "pattern": ZOD_EMAIL}, ["a.b@c.de", ".a@c.de", "a..b@c.de", "a@c.d"]),
    (
        {"pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}$)\d*\.\d*)$"},
        ["", "-", "12", "1.23", "1.234"],
    ),
    (
        {"enum": ["a", "ab", 'q"', 1, 2.5, None, [1, "x"], {"k": []}]},
        ["ab", "b", 'q"', 2.5, [1, "x"], {"k": []}],
    ),
    ({"type": "string", "enum": ["a", "abc", 1], "maxLength": 2}, ["a", "abc", 1]),
    ({"allOf": [{"enum": [1, 2, 3, 4]}, {"enum": [2.0, 3, 4, 5]}], "maximum": 3}, [1, 2, 3, 4, 5]),
    ({"const": None}, [None, 0]),
    ({"type": "array", "items": INT, "minItems": 2, "maxItems": 3}, [[1] * n for n in range(5)]),
    ({"prefixItems": [INT, TEXT], "items": False, "minItems": 1}, [[], [1], [1, "a"], [1, "a", 2], ["a"]]),
    ({"prefixItems": [INT], "items": NULL, "maxItems": 3}, [[], [1, None, None], [1, 1], [1, *[None] * 3]]),
    (
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [INT], "additionalItems": NULL},
        [[1], [1, None], [1, 2]],
    ),
    (record("b", a=INT, b=INT, c=INT), [{"b": 1}, {"a": 1, "b": 2, "c": 3}, {"a": 1, "c": 2}, {}]),
    ({"properties": {"a": INT, "b": False, 'é"': NULL}}, [{}, {'é"': None}, {"a": 1, 'é"': None}, {"b": 1}]),
    (record(a=INT) | {"additionalProperties": NULL}, [{"a": 1, "ab": None, "": None}, {"a": 1, "b": 1}]),
    (
        {"additionalProperties": INT, "minProperties": 1, "maxProperties": 2},
        [{}, {"a": 1}, dict.fromkeys("abc", 1)],
    ),
    ({"propertyNames": {"enum": ["x", "y"]}, "additionalProperties": INT}, [{"x": 1, "y": 2}, {"z": 1}]),
    ({"patternProperties": {"^a": INT}, "additionalProperties": False}, [{"ab": 1}, {"ab": ""}, {"b": 1}]),
    (
        {"allOf": [record(a=INT), record(a={"minimum": 3}, b=NULL)]},
        [{"a": 3, "b": None}, {"a": 2, "b": None}],
    ),
    (
        {"properties": {"a": INT, "b": INT}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{}, {"b": 1}],
    ),
    ({"oneOf": [INT, TEXT, record(a=INT), record(b=INT)]}, [1, "", {"a": 1}, {"b": 1}, {"a": 1, "b": 1}]),
    ({"anyOf": [{"not": {}}, INT]}, [1, ""]),
    (TREE, [{"value": 1, "next": {"value": 2, "next": None}}, {"value": 1, "next": {}}]),
    ({"type": "array", "items": {"$ref": "#"}, "maxItems": 2}, [[[], [[]]], [[1]]]),
    ({"$defs": {"a/b c": INT}, "items": {"$ref": "#/$defs/a~1b%20c"}}, [[1], [""]]),
    ({"$defs": {"endless": record(a=ref("endless"))}, "anyOf": [ref("endless"), INT]}, [1, {"a": 1}]),
]


@pytest.mark.parametrize(("schema", "values"), SCHEMAS)
def test_a_schema_admits_what_jsonschema_admits(probe, schema, values):
    validator = jsonschema.validators.validator_for(schema)(schema)
    for text in probe.walks({"json": schema}):
        validator.validate(json.loads(text))
    styles: list[dict] = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}]
    texts = [dumps(value, **style) for value in values for style in styles]
    assert probe.accepted({"json": schema}, texts) == [t for t in texts if validator.is_valid(json.loads(t))]


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_bounds_hold_to_the_last_digit(probe, kind):
    limits = [-100, -9.5, -0.25, 0, 0.1, 1, 19, 250.75]
    texts = [str(n) for n in [*range(-12, 22), -101, -100, -99, 99, 250, 251, 1000, -1000]]
    if kind == "number":
        texts += [f"{limit + step:.3f}" for limit in limits for step in (-0.1, -0.001, 0, 0.001, 0.1)]
        texts += ["0.99999999999999999999", "1.00000000000000000001"]
    lows, highs = itertools.cycle(["minimum", "exclusiveMinimum"]), ["maximum", "exclusiveMaximum"]
    bounds = [{key: limit} for limit in limits for key in (next(lows), next(lows), *highs)]
    bounds += [{next(lows): low, "maximum": high} for low, high in zip(limits, limits[3:], strict=False)]
    for bound in bounds:
        validator = jsonschema.Draft202012Validator(schema := {"type": kind, **bound})
        valid = {text for text in texts if validator.is_valid(json.loads(text))}
        accepted = set(probe.accepted({"json": schema}, texts))
        assert accepted <= valid, bound
        assert all(len(text) > 17 for text in valid - accepted), bound


def test_integer_bounds_are_exact_beyond_doubles(probe):
    texts = [str(2**62 + n) for n in range(4)]
    schema = {"type": "integer", "exclusiveMinimum": 2**62, "maximum": 2**62 + 2}
    assert probe.accepted({"json": schema}, texts) == texts[1:3]


@pytest.mark.parametrize(
    ("name", "parse", "good", "bad"),
    [
        ("date", datetime.date.fromisoformat, ["2024-02-29", "2000-02-29"], ["1900-02-29", "2023-04-31"]),
        ("time", datetime.time.fromisoformat, ["23:59:59.5+01:00"], ["24:00:00Z", "12:00:00"]),
        ("date-time", datetime.datetime.fromisoformat, ["2024-12-31T00:00:00Z"], ["2024-12-31"]),
        ("duration", re.compile(r"P[\dYMWDTHS]+").fullmatch, ["P1Y2M", "PT5S", "P3W"], ["P", "P1YT"]),
        ("ipv4", ipaddress.IPv4Address, ["192.0.2.255"], ["192.0.2.256", "01.2.3.4"]),
        ("ipv6", ipaddress.IPv6Address, ["::", "2001:db8::1", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
        ("uuid", uuid.UUID, [str(uuid.UUID(int=7**40))], ["0" * 32]),
        ("uri", re.compile(r"[a-zA-Z][\w+.-]*:[!-~]*").fullmatch, ["https://a.example/b?c#d"], ["a b", "/a"]),
        ("hostname", lambda text: text.encode("idna"), ["a-b.example"], ["-a", "a..b", "a." * 127 + "a"]),
    ],
)
def test_formats(probe, name, parse, good, bad):
    rule = {"json": {"type": "string", "format": name}}
    assert all(parse(json.loads(text)) is not None for text in probe.walks(rule))
    assert probe.accepted(rule, [dumps(text) for text in good + bad]) == [dumps(text) for text in good]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(ge=1, le=9)] = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friends: Annotated[list["Dog"], Field(max_length=1)] = []


class Household(BaseModel):
    """Who lives here."""

    name: Annotated[str, Field(min_length=1, max_length=12, pattern=r"^[A-Z][a-z ]*$", description="Short")]
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    box: tuple[int, float]
    share: Annotated[float, Field(gt=0, lt=1)]
    colours: dict[Colour, bool]
    since: datetime.date | None = None


def test_pydantic_reads_what_its_schema_admits(probe):
    rule = {"json": Household.model_json_schema()}
    for text in probe.walks(rule):
        Household.model_validate_json(text)
    pet = Dog(friends=[Dog()])
    home = Household(name="The cats", pet=pet, box=(1, 2.5), share=0.25, colours={Colour.GREEN: True})
    texts = [home.model_dump_json(), home.model_dump_json(indent=4, exclude_none=True)] * 5
    assert probe.accepted(rule, texts) == texts


def test_strings_take_every_escape_and_count_a_surrogate_pair_once(probe):
    good = [r'"\u00e9\/"', r'"\uD83D\ude00a"', r'"\b\u0000"']
    bad = [r'"\ud83d"', r'"\ude00"', r'"\x"', '"\n"', r'"\ud83d\ude00ab"']
    assert probe.accepted({"json": {"type": "string", "maxLength": 2}}, good + bad) == good


def test_white_space_is_bounded(probe):
    good = ["{}", "{ }", "{\n" + " " * 64 + "}"]
    bad = ["{  }", "{\n\n}", "{\n" + " " * 65 + "}", " {}", "{}\n", "[]"]
    assert probe.accepted({"object": True}, good + bad) == good


def test_a_listed_name_cannot_come_back_as_another(probe):
    schema = record(a=INT) | {"additionalProperties": True}
    assert not probe.accepted({"json": schema}, ['{"a":1,"a":""}', r'{"a":1,"\u0061":""}'])


def test_branches_that_share_a_recursive_start_do_not_multiply(probe):
    branches = [record(left=ref("e"), op={"const": op}) for op in "+-*"]
    schema = {"$defs": {"e": {"anyOf": [*branches, INT]}}, **ref("e")}
    text = '{"left":' * 150 + "1" + ',"op":"*"}' * 150
    assert probe.accepted({"json": schema}, [text]) == [text]


def test_a_count_that_is_ambiguous_keeps_one_state(probe):
    text = "aaaa " * 999
    assert probe.accepted({"regex": r"((a{1,9} ?){1,40},?){1,25}"}, [text, text + "a a"]) == [text]


PATTERNS = [
    *[r"a{1,2}b|a{2,3}b|a{3}", r"a{0,1}b|a{3,}b", r"(a+b?){2}"],
    *[r"", r"a|bc|", r"(a|ab)(c|bcd)*?", r"^\d{2,3}-?\Z", r"(?:ab){,2}c{2,}", r"a{,}b{x}{", r"(a?){3}b"],
    *[r"[]a-c-]+", r"[^a\n]{1,3}", r".\..", r"(?s).{2}", r"\w+\s\W", r"(?a)\w\D", r"[\d\-é]{2}", r"[^\W\d]+"],
    *[r"\x61\u00e9\U0001F600\t\0", r"[α-ω你-好]😀?", r"(?i)[a-c]k[^é]", r"(?P<x>a|b)$|^c", r"(?!ab)\w{2}"],
    *[r"(?=.*\d)(?=.*a).{2,3}", r"a(?!b$)[bc\n]*", r"(a|b)*a(a|b){20}", r"(\w+ ?){1,50}", r"[\ud7ff-\ue000]"],
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_regex_admits_what_re_admits(probe, pattern):
    walks = probe.walks({"regex": pattern})
    # utf8proc and Python may know different versions of Unicode.
    walks = [text for text in walks if r"\w" not in pattern.lower() or max(text) < "\u0500"]
    assert all(re.fullmatch(pattern, text) for text in walks)
    alphabet = "abcAK1٣ .-\néÉ你😀"
    texts = ["".join(t) for n in range(4) for t in itertools.product(alphabet, repeat=n)]
    assert probe.accepted({"regex": pattern}, texts) == [t for t in texts if re.fullmatch(pattern, t)]


def test_general_categories(probe):
    assert probe.accepted({"regex": r"\p{Lu}\P{L}"}, ["É1", "é1", "Éa"]) == ["É1"]


def test_tool_calls_compose_and_each_schema_keeps_its_own_definitions(probe):
    tools = {name: {"$defs": {"x": kind}, **record(x=ref("x"))} for name, kind in [("f", INT), ("ff", NULL)]}
    calls = [
        {"sequence": [{"text": f'{{"name": "{name}", "arguments": '}, {"json": schema}, {"text": "}"}]}
        for name, schema in tools.items()
    ]
    call = {"sequence": [{"text": "<tool_call>\n"}, {"either": calls}, {"text": "\n</tool_call>"}]}
    rule = {"repeat": call, "min": 1, "max": 3}
    counts = set()
    for text in probe.walks(rule):
        outside, *bodies = re.split(r"<tool_call>\n(.*?)\n</tool_call>", text, flags=re.DOTALL)
        assert outside + "".join(bodies[1::2]) == ""
        counts.add(len(bodies) // 2)
        for body in map(json.loads, bodies[::2]):
            jsonschema.validate(body["arguments"], tools[body["name"]])
    assert counts == {1, 2, 3}


@pytest.mark.parametrize(
    "rule",
    [
        {"object": True},
        {"json": {"type": "string", "minLength": 3, "maxLength": 42}},
        {"json": {"pattern": "^[a-z ]+[.]$", "minLength": 4, "maxLength": 20}},
        {"json": record(the=INT) | {"additionalProperties": True}},
        {"regex": r"[^1]{0,5}the\w{2,9}(.|\n)*"},
    ],
)
def test_masks_equal_trying_each_token(probe, rule):
    assert "error" not in probe.ask(rule, walks=3, steps=25, compare=True)


def test_special_tokens_are_never_text_and_stop_tokens_only_end_it(probe):
    a = probe.ids[b"a"]
    feed = [[a], [], [probe.stop, a], [a, probe.stop, a], [a, probe.special]]
    assert probe.ask({"regex": ".+"}, feed=feed)["fed"] == [True, False, False, False, False]
    assert "needs a stop token" in probe.ask({"regex": "a"}, stop=10**6)["error"]
    assert "one of its stop tokens" in probe.ask({"regex": "a"}, stop=a, walks=1)["error"]


def test_text_that_the_vocabulary_cannot_spell_is_no_dead_end(partial):
    missing = next(chr(byte) for byte in range(1, 128) if bytes([byte]) not in partial.ids)
    assert set(partial.walks({"either": [{"text": "a" + missing}, {"text": "t"}]})) == {"t"}
    assert "nothing that the model can write" in partial.ask({"text": missing})["error"]


def test_a_long_string_outlives_the_cache(probe):
    texts = [dumps("é1" * 6000), dumps("é1" * 6000 + "a")]
    assert probe.accepted({"json": {"type": "string", "maxLength": 12000}}, texts) == texts[:1]


def test_a_reply_that_reaches_the_limit_on_states_ends_with_an_error(probe):
    reply = probe.ask({"regex": "(a{999}){999}(a{999}){999}"}, feed=[[probe.ids[b"a" * 40]] * 40000])
    assert "past the limit of 1048576 rules and states" in reply["error"]


def nest(depth):
    return {"$defs": {str(i): {"items": ref(i + 1)} for i in range(depth)} | {str(depth): INT}, **ref(0)}


def doubling(keyword):
    levels = {str(i): {keyword: [ref(i + 1), ref(i + 1)]} for i in range(60)}
    return {"$defs": levels | {"60": True}, **ref(0)}


@pytest.mark.parametrize(
    ("schema", "message", "unsupported"),
    [
        (record(a={"items": {"uniqueItems": True}}), "#/properties/a/items/uniqueItems: qvl cannot", True),
        ({"$defs": {"n": {"multipleOf": 2}}, **ref("n")}, "#/$defs/n/multipleOf: qvl cannot", True),
        ({"anyOf": [INT, {"not": INT}]}, "#/anyOf/1/not: qvl cannot", True),
        ({"if": INT, "then": INT}, "#/if: qvl cannot", True),
        ({"format": "isbn"}, '#/format: qvl cannot enforce the format "isbn"', True),
        ({"pattern": r"\ba"}, "#/pattern: a word boundary", True),
        ({"minProperties": 2}, "#/minProperties: qvl cannot", True),
        ({"$ref": "other.json"}, "#/$ref: only a path in this schema", True),
        (
            record(a={"oneOf": [INT, {"type": "number"}]}),
            "#/properties/a/oneOf: a value may match both",
            True,
        ),
        ({"oneOf": [record(a=INT), record(a=INT, b=INT)]}, "both branch 1 and branch 0", True),
        (ref("gone"), "#/$ref: the schema has no #/$defs/gone", False),
        ({"anyOf": [{"$ref": "#"}, INT]}, "refers to itself", False),
        ({"type": "text"}, "#/type: must be null, boolean", False),
        ({"maxLength": -1}, "#/maxLength: must be a whole number", False),
        ({"required": [1]}, "#/required: must be an array of strings", False),
        (record(a=3), "#/properties/a: a schema must be", False),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "nothing that the model can write", False),
        ({"pattern": "^(ab)+$", "minLength": 3, "maxLength": 3}, "nothing that the model can write", False),
        (record(a={"$ref": "#"}), "nothing that the model can write", False),
        (nest(300), "nest more than 200 deep", False),
        (doubling("allOf"), "too complex", False),
        (doubling("anyOf"), "more than 32 schemas", False),
        ({"pattern": "a.{30}$", "maxLength": 99}, "too complex", False),
        ({"pattern": "a", "minLength": 10**9}, "too complex", False),
    ],
)
def test_schemas_are_refused_with_the_path_and_the_cause(probe, schema, message, unsupported):
    reply = probe.ask({"json": schema})
    assert reply["error"].startswith("schema: ")
    assert message in reply["error"]
    assert reply["unsupported"] == unsupported


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(a)\1", "a backreference"),
        (r"(?<=a)b", "lookbehind"),
        (r"a*+", "a possessive quantifier"),
        (r"(?m)a", "an inline flag"),
        (r"\p{Greek}", "a Unicode property"),
        (r"a^b", "a start anchor after other text"),
        (r"(a$)+", "inside a repetition"),
        (r"(a", "a group is not closed"),
        (r"a)", "closes no group"),
        (r"[a", "ends inside a class"),
        (r"[z-a]", "a bad range"),
        (r"a**", "nothing to repeat"),
        (r"a{3,2}", "minimum is above"),
        (r"a{99999999999}", "too large"),
        (r"\xg", "names no character"),
        (r"\q", "an unknown escape"),
        (r"a$b", "nothing that the model can write"),
        pytest.param("(" * 9999, "nest more than 200 deep", id="deep"),
        pytest.param(r"\w" * 9999, "too complex", id="long"),
    ],
)
def test_regexes_are_refused_by_name(probe, pattern, message):
    assert message in probe.ask({"regex": pattern})["error"]
