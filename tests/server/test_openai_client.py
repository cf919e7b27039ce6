"""The official client, unchanged."""

import json

import jsonschema
import openai
import pytest
from server_support import ask, client_of, picture

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}, "dark": {"type": "boolean"}},
    "required": ["colour", "dark"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}]


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


def test_a_chat_about_a_picture_gets_what_qvl_batch_gives(client, qvl, model):
    request = ask(picture(), "what is this?", max_tokens=8, n=2, logprobs=True, top_logprobs=2)
    reply = client.chat.completions.create(**request).to_dict()
    (expected,) = qvl.batch(model, [request], "--served-model-name", "tiny")
    assert [reply[key] for key in ("choices", "usage", "media")] == [
        expected[key] for key in ("choices", "usage", "media")
    ]


def test_a_stream_adds_up_to_the_whole_reply(client):
    request = ask(max_tokens=40, n=2, extra_body={"ignore_eos": True})
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.completion_tokens) == ([], 80)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_text_or_ids_and_stream(client, server):
    text = "the red light"
    tokens = server.call("/tokenize", {"prompt": text}).json["tokens"]
    assert server.call("/detokenize", {"tokens": tokens}).json["prompt"] == text
    fields = {"model": "tiny", "max_tokens": 12, "seed": 3}
    reply = client.completions.create(prompt=text, **fields)
    assert (reply.object, reply.usage.prompt_tokens) == ("text_completion", len(tokens))
    assert client.completions.create(prompt=tokens, **fields).choices == reply.choices
    chunks = client.completions.create(prompt=text, stream=True, **fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


def test_a_tool_is_called_whole_or_streamed(client):
    request = ask(
        tools=TOOLS, tool_choice={"type": "function", "function": {"name": "paint"}}, max_tokens=200
    )
    (call,) = client.chat.completions.create(**request).choices[0].message.tool_calls
    assert call.function.name == "paint"
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    with client.chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("paint", call.function.arguments)


def test_a_call_goes_back_as_the_client_gave_it_with_its_result(client, server):
    class Lamp(openai.BaseModel):
        lit: bool

    tools = [openai.pydantic_function_tool(Lamp)]
    request = ask(tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=200)
    message = client.chat.completions.parse(**request).choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Lamp)
    messages = [*request["messages"], message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    reply = client.chat.completions.create(
        **ask(messages=messages, tools=tools), extra_body={"return_token_ids": True}
    )
    prompt = server.call("/detokenize", {"tokens": reply.prompt_token_ids}).json["prompt"]
    assert prompt.index('"arguments": {"lit": ') < prompt.index("done")


def test_a_large_reply_is_what_qvl_batch_gives(server, qvl, model):
    request = ask("the light " * 100, prompt_logprobs=20)
    (expected,) = qvl.batch(model, [request], "--served-model-name", "tiny")
    assert server.chat(request)["prompt_logprobs"] == expected["prompt_logprobs"]


def test_structured_outputs_parse(client):
    class Lamp(openai.BaseModel):
        lit: bool

    reply = client.chat.completions.parse(**ask(max_tokens=200), response_format=Lamp)
    assert isinstance(reply.choices[0].message.parsed.lit, bool)
    choice = {"structured_outputs": {"choice": ["yes", "no"]}}
    reply = client.chat.completions.create(**ask(max_tokens=9), extra_body=choice)
    assert reply.choices[0].message.content in ("yes", "no")


def test_models_are_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


@pytest.mark.parametrize("stream", [False, True])
def test_errors_are_raised_as_their_kinds(client, stream):
    with pytest.raises(openai.NotFoundError, match="other"):
        client.chat.completions.create(**ask(model="other"), stream=stream)
    with pytest.raises(openai.BadRequestError, match="temperature") as caught:
        client.chat.completions.create(**ask(temperature=-1), stream=stream)
    assert (caught.value.type, caught.value.code) == ("invalid_request_error", "invalid")
    with pytest.raises(openai.NotFoundError):
        client.moderations.create(model="tiny", input="hello")
