"""Reasoning, tool calls and constraints, from a request to its reply."""

import json
import re

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.library import Library
from support.vocabulary import CHAT_TEMPLATE, TOKEN_IDS, TOKENS

SCHEMA = {
    "type": "object",
    "properties": {"hue": {"enum": ["red", "blue"]}, "lit": {"type": "boolean"}},
    "required": ["hue", "lit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "paint", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "wait"}},
]
ASK = {"messages": [{"role": "user", "content": "hello"}], "seed": 1, "max_tokens": 400}
# Tokens of these tests' own, so that a few of them make a whole reply.
PHRASES = [
    "<think>\nhm\n</think>\n\n",
    'Sure.\n<tool_call>\n{"name": "paint", "argum',
    'ents": {"hue": "red"}}\n</tool_call>',
    '\n<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>',
]
IDS = TOKEN_IDS | {phrase: len(TOKENS) + index for index, phrase in enumerate(PHRASES)}
END = "<|endoftext|>"  # unlike <|im_end|>, it is in no prompt, and so escapes the penalty
LISTING = "{% if tools %}{{ tools | tojson }}{% endif %}"
# As in Qwen3's templates: one that always reasons, and one that does unless told not to.
ALWAYS = "{{ '<think>\\n' }}"
SWITCHED = "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"


@pytest.fixture(scope="module")
def library_ending(build_dir, checkpoint):
    def make(ending):
        def edit(draft):
            added = draft.files["tokenizer.json"]["added_tokens"]
            added += [added[-1] | {"id": IDS[phrase], "content": phrase} for phrase in PHRASES]
            draft.files["chat_template.jinja"] = LISTING + CHAT_TEMPLATE + ending

        return Library(build_dir, checkpoint("qwen3_vl", edit=edit))

    return make


@pytest.fixture(scope="module")
def library(library_ending):
    return library_ending("")


def liking(*tokens):
    """Each token is the likeliest until it has been used."""
    biases = {str(IDS[token]): 100 - 19 * index for index, token in enumerate(tokens)}
    return {"logit_bias": biases, "repetition_penalty": 100, "temperature": 0}


def summary(choice):
    message = choice["message"]
    assert message.get("reasoning") == message.get("reasoning_content")
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or []
    ]
    return message.get("reasoning"), message["content"], calls, choice["finish_reason"]


def streamed(library, *requests):
    """Each request's choices, once the openai client has put the same together from its chunks."""
    results = []
    for *chunks, reply in library.events(*(("chat", ASK | fields | {"stream": True}) for fields in requests)):
        ChatCompletion.model_validate(reply, strict=True)
        state = ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))
        gathered = state.current_completion_snapshot.model_dump(warnings=False)["choices"]
        for whole, sum_of_chunks in zip(reply["choices"], gathered, strict=True):
            assert summary(sum_of_chunks) == summary(whole)
            if whole["logprobs"]:
                assert sum_of_chunks["logprobs"]["content"] == whole["logprobs"]["content"]
        ids = [call["id"] for choice in reply["choices"] for call in choice["message"].get("tool_calls", [])]
        assert ids == [call["id"] for choice in gathered for call in choice["message"]["tool_calls"] or []]
        assert len(set(ids)) == len(ids)
        results.append([summary(choice) for choice in reply["choices"]])
    return results


def test_reasoning_and_calls_go_to_their_fields(library):
    paint, wait = ("paint", '{"hue": "red"}'), ("wait", "{}")
    answer = "".join(PHRASES[1:])
    cases = [
        ({}, ("hm", "Sure.", [paint, wait], "tool_calls")),
        ({"parallel_tool_calls": False}, ("hm", "Sure.", [paint], "tool_calls")),
        ({"max_tokens": 2}, ("hm", PHRASES[1], [], "length")),
        ({"max_tokens": 3}, ("hm", "Sure.", [paint], "length")),
        ({"stop": "red"}, ("hm", answer.split("red")[0], [], "stop")),
        ({"tool_choice": "none"}, ("hm", answer, [], "stop")),
        ({"tools": None, "include_reasoning": False}, (None, answer, [], "stop")),
        ({"tools": [], "separate_reasoning": False}, (None, "".join(PHRASES), [], "stop")),
        (liking(PHRASES[3], END), (None, None, [wait], "tool_calls")),
        (liking(END), (None, "", [], "stop")),
    ]
    script = liking(*PHRASES, END) | {"tools": TOOLS, "n": 2, "logprobs": True}
    assert streamed(library, *(script | fields for fields, _ in cases)) == [[case] * 2 for _, case in cases]


def test_qvl_run_shows_the_reasoning(qvl, library_ending):
    model = library_ending(ALWAYS).model
    [reply] = qvl.batch(model, [ASK | {"max_tokens": 9}])
    shown = qvl("run", "-m", model, "--seed=1", "--max-tokens=9", "hello").stdout
    assert shown.split() == reply["choices"][0]["message"]["reasoning"].split() != []


def test_a_prompt_that_ends_in_reasoning_is_carried_on(library, library_ending):
    script = liking("red", "</think>", "Ġblue", END)
    reasoned, plain = [("red", " blue", [], "stop")], [(None, "red</think> blue", [], "stop")]
    assert streamed(library_ending(ALWAYS), script) == [reasoned]
    begun = [*ASK["messages"], {"role": "assistant", "content": "<think>\nso"}]
    assert streamed(
        library,
        script | {"messages": begun, "continue_final_message": True},
        script | {"messages": [{"role": "user", "content": "<think>"}]},
    ) == [reasoned, plain]


def test_every_spelling_of_a_constraint_is_obeyed(library):
    def is_valid(text):
        return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))

    pattern, choices = r"\n[a-cé]{3}-\d", ["<think>a</think>", "red", "red light"]
    closing = {"logit_bias": {str(ord("}")): 9, str(ord('"')): 8}}
    cases = [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
            is_valid,
        ),
        ({"structured_outputs": {"json": SCHEMA, "regex": None, "disable_any_whitespace": False}}, is_valid),
        ({"guided_json": json.dumps(SCHEMA)}, is_valid),
        (closing | {"response_format": {"type": "json_object"}}, lambda text: type(json.loads(text)) is dict),
        (
            closing | {"structured_outputs": {"json_object": True}},
            lambda text: type(json.loads(text)) is dict,
        ),
        ({"structured_outputs": {"regex": pattern}}, re.compile(pattern).fullmatch),
        ({"guided_regex": pattern}, re.compile(pattern).fullmatch),
        ({"structured_outputs": {"choice": choices}}, choices.__contains__),
        ({"guided_choice": choices[:1]}, choices[0].__eq__),
    ]
    results = streamed(library, *(fields | {"n": 4} for fields, _ in cases))
    for (fields, accepts), summaries in zip(cases, results, strict=True):
        assert all(accepts(text) and finish == "stop" for _, text, _, finish in summaries), (
            fields,
            summaries,
        )
    [completion] = library.each("complete", {"prompt": ["a", "b"], "n": 2, "guided_regex": pattern})
    assert [bool(re.fullmatch(pattern, choice["text"])) for choice in completion["choices"]] == [True] * 4


def test_a_forced_call_fits_its_tool(library):
    ask = {"tools": TOOLS, "n": 8, "temperature": 5, "max_tokens": 2000}
    required, single, named = streamed(
        library,
        ask | {"tool_choice": "required"},
        ask | {"tool_choice": "required", "parallel_tool_calls": False},
        ask | {"tool_choice": {"type": "function", "function": {"name": "paint"}}},
    )
    for _, content, calls, finish in required + single + named:
        assert (content, finish) == (None, "tool_calls")
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), {"paint": SCHEMA, "wait": {"const": {}}}[name])
    assert max(len(calls) for _, _, calls, _ in required) > 1
    assert {tuple(name for name, _ in calls) for _, _, calls, _ in single} == {("paint",), ("wait",)}
    assert {tuple(name for name, _ in calls) for _, _, calls, _ in named} == {("paint",)}


def test_the_model_chooses_between_a_call_and_the_format_or_free_text(library):
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    formatted = {"tools": TOOLS, "guided_choice": ["this"]}
    [call], [text], [free], [held] = streamed(
        library,
        formatted | liking("<tool_call>", END) | {"tools": [strict[1]]},
        formatted | liking("this", END),
        liking("<", "<tool_response>", "Ġblue", END) | {"tools": strict},
        liking(PHRASES[1], PHRASES[2], END) | {"tools": strict},  # its arguments lack "lit"
    )
    assert call == (None, None, [("wait", "{}")], "tool_calls")
    assert text == (None, "this", [], "stop")
    assert free == (None, "<<tool_response> blue", [], "stop")
    assert held[1].startswith("Sure.")
    jsonschema.validate(json.loads(held[2][0][1]), SCHEMA)


def test_a_constraint_starts_after_any_reasoning(library, library_ending):
    choice = {"guided_choice": ["yes"]}
    script = choice | liking("<think>", "red", END, "</think>")
    reasoned, direct = [("red", "yes", [], "stop")], [(None, "yes", [], "stop")]
    assert streamed(library, script) == [direct]
    assert streamed(library_ending(ALWAYS), script) == [reasoned]
    assert streamed(
        library_ending(SWITCHED),
        script,
        choice | liking("y"),
        script | {"chat_template_kwargs": {"enable_thinking": False}},
    ) == [reasoned, direct, direct]


def test_min_tokens_and_ignore_eos_put_off_the_end_as_far_as_the_constraint_allows(library):
    eager = {"guided_regex": "[0-9]{1,6}", "logit_bias": {str(IDS[END]): 100}}
    extras = [{}, {"min_tokens": 3}, {"min_tokens": 9}, {"ignore_eos": True}]
    results = streamed(library, *(eager | fields for fields in extras))
    assert [(len(text), finish) for [(_, text, _, finish)] in results] == [(n, "stop") for n in (1, 3, 6, 6)]


def test_constrained_replies_are_the_same_in_any_batch(qvl, library):
    forms = [{"guided_json": SCHEMA}, {}, {"guided_regex": "[a-z ]{20}"}, {"guided_json": SCHEMA, "seed": 2}]
    requests = [ASK | {"n": 3, "logprobs": True, "max_tokens": 40} | form for form in forms]
    together = qvl.batch(library.model, requests * 2)
    assert [reply["choices"] for reply in together] == [
        r["choices"] for r in library.each("chat", *requests)
    ] * 2


def test_a_bad_constraint_is_named(library):
    cases = [
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "both constrain the reply"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice must be a list"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs.grammar is not supported"),
        ({"guided_json": "{"}, "guided_json is not valid JSON"),
        ({"guided_json": {"type": "colour"}}, "guided_json"),
        ({"response_format": {"type": "yaml"}}, "response_format.type must be"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "give a schema as"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "fly"}}}, '"fly", which is not in tools'),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}], "tool_choice": "required"}, "tools[0]"),
    ]
    errors = library.each("chat", *(ASK | fields for fields, _ in cases))
    for error, (_, words) in zip(errors, cases, strict=True):
        assert words in error["error"]
