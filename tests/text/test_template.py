"""Chat templates against jinja2."""

import itertools
import json
import math
import random
import struct

import pytest
from text_reference import ask, jinja_render, random_texts

VARIABLES = {
    "s": "  Héllo, wörld 😀\n",
    "n": [3, 1, 2],
    "d": {"b": 1, "a": [1.5, None, True], "items": "shadowed", "é": {}},
    "people": [
        {"name": "bo", "age": 3, "pet": {"kind": "cat"}},
        {"name": "Al", "age": 3},
        {"name": "al", "age": 1},
    ],
    "nothing": None,
}

# A line is one template, or one expression. Each must render in jinja2.
EXPRESSIONS = r"""
1 + 2 * 3 - 4, 7 / 2, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 2 ** 3 ** 2, 2 ** -1
-2 ** 2, 7.5 // 2, -7.5 % 2, +true
1_000, 1e3, 1.5e-7, 1e16, 123456789012345678.0, 0.0001, -0.0, 0.1 + 0.2, 1e308 * 10
'a' "b" ~ 1 ~ none ~ missing, 'ab' * 2, 2 * [0], 'a' * -1, n + [4], (1,) + (2,), (), 1 ~ 2 * 3
'\n\t\\\'\"\x41\u00e9\U0001f600\101\q é', "it's", 'a"b', '\x00\x7f\xa0\u200b'
1 < 2 <= 2, 3 > 2 > 2, 'a' < 'é', [1, 2] < [1, 3], [1] >= [1, 0]
1 == 1.0 == true, [1] != (1,), d == d
'ö' in s, 2 in n, 'b' in d, 'z' not in d, 1 in missing
missing in n, not 1 in n, missing == missing
0 or 'x', 1 and [], none or missing, not(0), not '' and 2, 'a' if 0 else 'b' if 0 else 'c', ('a' if 0) ~ '.'
n[0], n[-1], n[3], n.1, s[3], s[-2], d.a[1], d['b']
d.z, d['items'], nothing.x, s.x, n['x'], [[1]].0.0
{'a': {'b': 1}}, {1: 2, 1: 3,}, [1, 2,], dict(d, b=2)
d.get('b'), d.get('z'), d.get('z', 0), d.items is string
d.keys()|list, d.values()|list, d.items()|list, d|items|list, missing|items|list
d|length, s|count, missing|length
s.strip(), s.lstrip(), s.rstrip('\n😀'), s.strip(' Hé')
s|trim, 12|trim('1'), '\x1c\u3000a\x85'|trim, missing|trim
s.split(), s.split('l'), s.split('l', 1)
s.split(none, 1), s.split(',', maxsplit=0), ''.split(), ''.split('a')
s.startswith('  H'), s.endswith(('x', '\n')), s.endswith('x' * 99)
s.find('w'), s.find('z'), s.count('l')
s.replace('l', 'LL'), s.replace('l', '', 2), 'aé'.replace('', '-'), s|replace('ö', 'o'), '-'.join(['a', 'b'])
s.upper(), s.lower(), s|upper, s|lower, 'éA b'|capitalize, 'éA'.capitalize()
'a\n\nb\n'|indent, 'a\n\nb'|indent(2, true), 'a\n\nb'|indent('>', blank=true)
d|string, none|string, missing|string
missing|default(1), none|default(1), ''|d(1, true), missing|default, -3|abs, (-1.5)|abs
'42'|int, ' 4.7 '|int, 'x'|int, 'x'|int(7), 3.9|int, true|int, none|int, '1.5'|float, 2|float, 'x'|float
d|tojson, d|tojson(indent=2), d|tojson(indent=0)
s|tojson(ensure_ascii=true), {1: (), none: 1.0}|tojson
d|tojson(sort_keys=true, separators=(',', ':')), '<&>\x01\x7f'|tojson, [[], {}]|tojson(indent='\t')
n|first, n|last, []|first, s|list, n|reverse|list, s|reverse
n|join, n|join(', '), people|join('/', 'name')
n|sort, n|sort(true), people|sort(attribute='age', reverse=true), ['b', 'A', 'a', 'C']|sort, d|dictsort
n|min, n|max, people|max(attribute='age'), n|sum, people|sum('age', 10), people|unique(attribute='name')|list
people|map(attribute='name')|list, people|map(attribute='pet', default=0)|list, n|map('string')|list
[[1, 2]]|map(attribute='1')|list, people[:1]|map(attribute='pet.kind')|list, none|map('upper')|list
n|select('odd')|list, n|reject('equalto', 1)|join, [0, 1]|select|list, n|select('>', 1)|list, 1 if []|select
people|selectattr('pet')|list, people|rejectattr('age', 'in', [3])|list
people|selectattr('pet', 'defined')|first
4 is even, 4 is odd, 9 is divisibleby 3, 1 is not in n, 1 is sameas true, not nothing is none, 1 is lt(2)
range(3)|list, range(1, 3)|list, range(5, 0, -2)|list, strftime_now('%%|%Y')|length, tools, documents
"""
STATEMENTS = r"""
{% if 0 %}a{% elif n %}b{% else %}c{% endif %}{% if missing %}d{% else %}e{% endif %}{{ '<b>'|safe }}
{% for x in n %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.length }}{% endfor %}
{% for x in n %}{{ loop.first, loop.last, loop.previtem, loop.nextitem, loop['index'] }}{% endfor %}
{% for x in n if x > 1 %}{{ x, loop.last }}{% else %}none{% endfor %}
{% for x in missing %}{% else %}0{% endfor %}
{% for k, v in d.items() %}{{ k }}={{ v }};{% endfor %}
{% for a, (b, c) in [[1, 'xy']] %}{{ a, c }}{% endfor %}
{% for x in n %}{% for y in 'ab' %}{{ loop.index }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}
{% for x in n %}{% if x == 1 %}{% continue %}{% endif %}{{ x }}{% endfor %}
{% for x in n %}{% break %}{% else %}else{% endfor %}
{% set x = 1 %}{% for i in n %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}{{ i }}
{% if n %}{% set n = n[1:] %}{% endif %}{% set a, b = n %}{% set t = a, b %}{{ t }}
{% set ns = namespace(sum=0) %}{% for i in n %}{% set ns.sum = ns.sum + i %}{% endfor %}{{ ns.sum, ns.x }}
{% set x %} a{% set y = 1 %}{{ y }} {% endset %}{% set z | trim | upper %}{{ x }}{% endset %}{{ x, y, z }}
{% macro m(a, b=a ~ c, c=none) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(1, c=2) }}{{ m()|length }}
{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(30) }}
{%macro m()%}{{x}}{{i}}{%set x = 9%}{%endmacro%}{%set x = 2%}{%for i in n%}{{m()}}{%endfor%}{{x}}
a{% generation %}b{{ 1 }}{% endgeneration %}{# {{ c }} #}{ d }} %} {{ '}}' }}{{ {'a': {'b': 1}} }}
{% if 0 %}{{ n|nosuchfilter }}{% endif %}fine
"""
FAILURES = r"""
{{ missing.x }}
{{ missing[0] }}
{{ missing[1:] }}
{{ 'a' + missing }}
{{ 'a' + n }}
{{ 1 < 'a' }}
{{ 1 in s }}
{{ 1 // 0 }}
{{ n[::0] }}
{{ none|length }}
{{ n|select|length }}
{{ missing|tojson }}
{{ s|items|list }}
{{ s.split('') }}
{{ n.append(1) }}
{{ range(100001)|length }}
{% for x in nothing %}{% endfor %}
{% set a, b = n %}
{% set d.b = 1 %}
{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}
{% break %}
{% if 1 %}
{% endif %}
{% for x in n %}{% endif %}
{{ 1 + }}
{{ (1 }}
{{ 1) }}
{{ 'a }}
{{ '\u12' }}
{{ é $ }}
{# a
{%
"""


def lines(block):
    return block.strip().split("\n")


def assert_same_output(build_dir, folder, cases, *, must_render=True):
    """Each (source, variables) gives jinja2's text, or fails as it does."""
    replies = ask(build_dir, folder, [{"source": source, "variables": values} for source, values in cases])
    for (source, values), reply in zip(cases, replies, strict=True):
        expected = jinja_render(source, values)
        assert expected is not None or not must_render, source
        assert reply.get("text") == expected, (source[:300], reply.get("error"))
    return replies


def render(build_dir, folder, source=None, **variables):
    return ask(build_dir, folder, [{"source": source, "variables": variables}])[0]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_expressions(build_dir, tmp_path):
    assert_same_output(
        build_dir, tmp_path, [("{{ " + line + " }}", VARIABLES) for line in lines(EXPRESSIONS)]
    )


def test_statements(build_dir, tmp_path):
    assert_same_output(build_dir, tmp_path, [(line, VARIABLES) for line in lines(STATEMENTS)])


def test_what_jinja2_refuses_is_an_error_with_its_line(build_dir, tmp_path):
    cases = [("a\n{# b\n#}" + line + " c", VARIABLES) for line in lines(FAILURES)]
    for case, reply in zip(
        cases, assert_same_output(build_dir, tmp_path, cases, must_render=False), strict=True
    ):
        assert reply.get("error", "").startswith("source: line 3: "), case[0]


def test_every_type_test_on_every_type(build_dir, tmp_path):
    names = "defined undefined none boolean integer float number string mapping sequence iterable"
    names += " callable true false"
    values = "missing, none, true, false, 1, 1.0, s, n, (1,), d, n|select, namespace(), range"
    sources = [f"{{% for x in [{values}] %}}{{{{ x is {name} }}}}{{% endfor %}}" for name in names.split()]
    assert_same_output(build_dir, tmp_path, [(source, VARIABLES) for source in sources])


def test_slices(build_dir, tmp_path):
    bounds = [None, -9, -2, 0, 1, 3, 9]
    source = "{{ 'aé😀de'[a:b:c], [1, 2, 3, 4][a:b:c], (1, 2)[a:], ''[:b], 'abc'[::c] }}"
    triples = itertools.product(bounds, bounds, [None, -9, -2, -1, 2, 2**63 - 1])
    assert_same_output(build_dir, tmp_path, [(source, {"a": a, "b": b, "c": c}) for a, b, c in triples])


def test_strings_convert_to_numbers_as_in_python(build_dir, tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices("00112_.e+- ", k=rng.randrange(5))) for _ in range(1500)]
    texts = [text for text in texts if "e2" not in text]  # 1e20 is past 64 bits
    assert_same_output(build_dir, tmp_path, [("{{ x|int(-5), x|float }}", {"x": x}) for x in texts])


def test_white_space_control(build_dir, tmp_path):
    rng = random.Random(0)

    def tag():
        opening, body, closing = rng.choice([("{%", "set x = 1", "%}"), ("{{", "1", "}}"), ("{#", "c", "#}")])
        after = rng.choice(["", "", "-"] + ["+"] * (opening != "{{"))
        return f"{opening}{rng.choice(['', '', '-', '+'])} {body} {after}{closing}"

    def piece():
        return (
            tag() if rng.random() < 0.4 else rng.choice([" ", "\t", "\n", "\n", "\r\n", "\r", "x", "\u3000"])
        )

    assert_same_output(build_dir, tmp_path, [("".join(piece() for _ in range(12)), {}) for _ in range(1000)])


def test_floats_and_strings_print_as_pythons(build_dir, tmp_path):
    rng = random.Random(0)
    floats = [x for x in struct.unpack("2000d", rng.randbytes(16000)) if math.isfinite(x)]
    floats += [2.0**e for e in range(-1074, 1024)] + [10.0**e for e in range(-8, 25)]
    floats += [round(rng.uniform(-100, 100), rng.randrange(6)) for _ in range(500)]
    source = "{{ x }}{{ x|tojson }}{{ x|tojson(true) }}"
    values = [*(floats[i::50] for i in range(50)), *([text] for text in random_texts(0, 500))]
    assert_same_output(build_dir, tmp_path, [(source, {"x": value}) for value in values])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% include 'x' %}", "the tag 'include'"),
        ("{% for x in [] recursive %}{% endfor %}", "recursive loops"),
        ("{{ dict(**x) }}", "unpacking"),
        ("{{ 'a'|wordwrap }}", "the filter 'wordwrap'"),
        ("{{ 'a' is escaped }}", "the test 'escaped'"),
        ("{{ 'a'.zfill(2) }}", "'zfill'"),
        ("{{ 'a'.find('a', 1) }}", "find does not support"),
        ("{{ '%d' % 1 }}", "formatting"),
        ("{{ 2 ** 64 }}", "64 bits"),
    ],
)
def test_unsupported_jinja_is_refused_by_name(build_dir, tmp_path, source, cause):
    reply = render(build_dir, tmp_path, "\n" + source)
    assert reply["unsupported"]
    assert reply["error"].startswith("source: line 2: ")
    assert cause in reply["error"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "deep"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "deep"),
        ("{{ " + "-" * 5000 + "1 }}", "deep"),
        ("{{ 1" + " + 1" * 5000 + " }}", "deep"),
        ("{% if 1 %}" * 5000, "deep"),
        (
            "{% set n = namespace() %}{% for _ in range(999) %}{% set n.x = [n.x] %}{% endfor %}{{ n.x }}",
            "deep",
        ),
        ("{% set r = range(99999) %}{% for a in r %}{{ -1 in r }}{% endfor %}", "steps"),
        ("{% set s = 'a' * 99999 %}{% for _ in range(999) %}{{ s }}{% endfor %}", "more than 64 MiB"),
        (
            "{% set s = 'a' * 999999 %}{% for _ in range(999) %}{% set t = s ~ 1 %}{% endfor %}",
            "512 MiB of memory",
        ),
        ("a" * (2**20 + 1), "larger than the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_runaway_template_meets_a_limit(build_dir, tmp_path, source, cause):
    assert cause in render(build_dir, tmp_path, source)["error"]


def test_raise_exception_gives_its_message(build_dir, tmp_path):
    reply = render(build_dir, tmp_path, "{{ raise_exception('No ' ~ x) }}", x="images")
    assert reply == {"error": "source: line 1: No images", "unsupported": False}


def test_only_the_templates_own_bytes_are_trusted(build_dir, tmp_path):
    source = r"A{{ x ~ '\x42' }}{{ ['C', x]|join('D') }}{{ ('e' + x).upper()[:2] }}{{ x.replace('y', 'F') }}"
    assert render(build_dir, tmp_path, source, x="xy") == {"text": "AxyBCDxyEXxF", "trusted": "ABCDEF"}


def test_the_first_file_with_a_template_wins(build_dir, tmp_path):
    assert "has no chat template" in render(build_dir, tmp_path)["error"]
    for name in ["tokenizer_config.json", "processor_config.json", "chat_template.json"]:
        (tmp_path / name).write_text(json.dumps({"chat_template": name}))
        assert render(build_dir, tmp_path)["text"] == name
    (tmp_path / "chat_template.jinja").write_bytes("\ufeff{% if 1 %}\r\na\r\n{% endif %}\r\n".encode())
    assert render(build_dir, tmp_path)["text"] == "a\n"


def test_named_templates_and_named_tokens(build_dir, tmp_path):
    templates = [
        {"name": "tool_use", "template": "tools{{ eos_token }}"},
        {"name": "default", "template": "{{ bos_token }}{{ pad_token is defined }}{{ image_token }}"},
    ]
    config = {
        "chat_template": templates,
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "pad_token": None,
        "extra_special_tokens": {"image_token": "<i>"},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert render(build_dir, tmp_path) == {"text": "<s>False<i>", "trusted": "<s><i>"}
    assert render(build_dir, tmp_path, tools=[{}])["text"] == "tools</s>"
    assert render(build_dir, tmp_path, bos_token="mine") == {"text": "mineFalse<i>", "trusted": "<i>"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chat_template.jinja", b"", "is empty"),
        ("chat_template.jinja", b"caf\xe9", "not valid UTF-8 at byte 3"),
        ("chat_template.jinja", b"\n{% for x in y %}", "line 2: expected endfor"),
        ("chat_template.json", b'{"chat_template": "a', "not valid JSON"),
        ("processor_config.json", b'{"chat_template": 1}', "must be a template"),
        ("tokenizer_config.json", b'{"chat_template": [{"name": "rag", "template": "a"}]}', '"default"'),
    ],
)
def test_a_bad_template_file_is_named(build_dir, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    error = render(build_dir, tmp_path)["error"]
    assert name in error
    assert cause in error


def random_conversation(rng):
    def text():
        return rng.choice(
            ["", " Hi \n", "<think>\nhm\n</think>\n\nso", "<tool_response>1</tool_response>", 'é"😀']
        )

    def content():
        parts = [
            {"type": "image"},
            {"image_url": {"url": "u"}},
            {"type": "video"},
            {"type": "text", "text": text()},
        ]
        return text() if rng.random() < 0.7 else rng.choices(parts, [1, 1, 1, 4], k=rng.randrange(4))

    def assistant():
        arguments = {"city": text(), "days": [1, 0.1], "exact": True, "unit": None, "at": {"lat": 1e-7}}
        call = {"name": "weather", "arguments": rng.choice([arguments, arguments, json.dumps(arguments)])}
        extras = [
            {},
            {"reasoning_content": text()},
            {"tool_calls": [{"function": call}, call][: rng.randrange(3)]},
        ]
        return {"role": "assistant", "content": content() if rng.random() < 0.95 else None} | rng.choice(
            extras
        )

    messages = [{"role": "system", "content": content()}] * rng.randrange(2) + [
        {"role": "user", "content": content()}
    ]
    for role in rng.choices(["user", "assistant", "tool"], k=rng.randrange(5)):
        messages.append(assistant() if role == "assistant" else {"role": role, "content": content()})
    tool = {
        "type": "function",
        "function": {"name": "weather", "description": "é <b>", "parameters": {"x": 0.1}},
    }
    options = {
        "tools": [tool, tool],
        "add_generation_prompt": True,
        "add_vision_id": True,
        "enable_thinking": True,
    }
    return {"messages": messages} | {key: value for key, value in options.items() if rng.random() < 0.5}


def test_every_published_template(build_dir, shared_dir):
    rng = random.Random(0)
    conversations = [random_conversation(rng) for _ in range(150)]
    configs = sorted(shared_dir.glob("checkpoints/*/tokenizer_config.json"))
    assert configs
    for config in configs:
        own = next(config.parent.glob("chat_template.*"))
        source = own.read_text() if own.suffix == ".jinja" else json.loads(own.read_text())["chat_template"]
        replies = ask(build_dir, config.parent, [{"variables": values} for values in conversations])
        assert [reply.get("text") for reply in replies] == [jinja_render(source, c) for c in conversations]
        assert sum("text" in reply for reply in replies) > 75
        if (other := json.loads(config.read_text()).get("chat_template", source)) != source:
            assert_same_output(
                build_dir, config.parent, [(other, c) for c in conversations], must_render=False
            )
