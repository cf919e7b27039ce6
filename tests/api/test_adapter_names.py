"""Adapters by name: the options, loading and unloading, the model list and identities."""

import json
import shutil

import pytest
from openai.types import Model

from support.adapters import write_adapter
from support.library import Library

ASK = {"prompt_token_ids": [5, 6, 7], "max_tokens": 4, "temperature": 0, "logprobs": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def library(build_dir, checkpoint):
    return Library(build_dir, checkpoint("qwen3_vl"), ("served_model_name", "base"))


@pytest.fixture(scope="module")
def folders(library, tmp_path_factory):
    return [
        write_adapter(tmp_path_factory.mktemp("lora") / "a=b", library.model, seed=seed) for seed in (0, 1)
    ]


def answer(reply):
    return json.dumps(reply["choices"]), reply["weight_version"]


def ask(model):
    return "chat", ASK | {"model": model}


def test_model_picks_the_base_or_an_adapter(library, folders):
    named = library.using("lora_modules", f"a={folders[0]}")
    named = named.using(
        "lora_modules", json.dumps({"name": "b", "path": str(folders[1]), "base_model_name": "x"})
    )
    *replies, unknown, listing = named(*map(ask, (None, "base", "a", "b", "c")), ["models"])

    assert [reply["model"] for reply in replies] == ["base", "base", "a", "b"]
    assert answer(replies[0]) == answer(replies[1])
    assert all(len(set(column)) == 3 for column in zip(*map(answer, replies), strict=True))
    assert unknown == {
        "error": 'model "c" is not loaded: this is "base", with the adapters "a", "b"',
        "status": "not_found",
    }
    entries = [Model.model_validate(entry, strict=True).model_dump() for entry in listing["data"]]
    assert [(entry["id"], entry["parent"], entry["root"], entry["default"]) for entry in entries] == [
        ("base", None, str(library.model), True),
        ("a", "base", str(folders[0]), False),
        ("b", "base", str(folders[1]), False),
    ]
    assert [entry["weight_version"] for entry in entries] == [
        reply["weight_version"] for reply in replies[1:]
    ]
    assert {(entry["vision"], entry["coordinates"], entry["device"]) for entry in entries} == {
        (True, "per_mille", "cpu")
    }


def test_a_default_adapter_answers_requests_that_name_no_model(library, folders):
    both = library.using("adapter", folders[0], "lora_modules", f"a={folders[0]}")
    unloading, default, named, base = both(("unload", folders[0]), *map(ask, (None, "a", "base")))
    assert "not unloaded" in unloading["error"]
    assert default["model"] == str(folders[0])
    assert answer(default) == answer(named) != answer(base)


def test_a_load_is_whole_or_changes_nothing(library, folders, tmp_path):
    torn = shutil.copytree(folders[1], tmp_path / "torn")
    weights = torn / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    refusals = [
        (("load", "a", folders[1]), "already loaded"),
        (("replace", "a", torn), "adapter_model.safetensors"),
        (("replace", "a", tmp_path / "absent"), "absent"),
        (("load", "base", folders[1]), "names the base model"),
        (("load", "", folders[1]), "name must have"),
        (("unload", "b"), 'adapter "b" is not loaded'),
    ]
    loaded, before, *errors, after = library(
        ("load", "a", folders[0]), ask("a"), *(call for call, _ in refusals), ask("a")
    )
    assert loaded == {}
    assert all(words in error["error"] for error, (_, words) in zip(errors, refusals, strict=True)), errors
    assert answer(before) == answer(after)


def test_a_running_request_keeps_its_adapter(library, folders):
    long = ASK | {"model": "a", "max_tokens": 600}
    results = library.using("lora_modules", f"a={folders[0]}", "lora_modules", f"b={folders[1]}")(
        ("chat", long),
        ("start", long),
        ("replace", "a", folders[1]),
        ["finish"],
        ("chat", long | {"model": "b"}),
        ("start", long),
        ("unload", "a"),
        ["finish"],
        ask("a"),
    )
    first, _, _, through_replacing, second, _, _, through_unloading, gone = results
    assert answer(first) == answer(through_replacing) != answer(second) == answer(through_unloading)
    assert gone["status"] == "not_found"


def test_the_fingerprint_follows_an_adapters_content(library, folders, tmp_path):
    copy = shutil.copytree(folders[0], tmp_path / "copy")
    for option, prefix in (("adapter", ""), ("lora_modules", "a=")):
        first, moved, other = (
            library.using(option, f"{prefix}{folder}")(["fingerprint"])
            for folder in (folders[0], copy, folders[1])
        )
        assert first == moved != other


def test_a_wrong_adapter_option_stops_the_start(qvl, library, folders, tmp_path):
    def refusal(*flags, status):
        return qvl("batch", "-m", library.model, "-", *flags, stdin=json.dumps(ASK), status=status).stderr

    assert "NAME=DIR" in refusal("--lora-modules=nameless", status=2)
    assert "NAME=DIR" in refusal('--lora-modules={"name": "a"}', status=2)
    assert "absent" in refusal("--adapter", tmp_path / "absent", status=1)
    assert "already loaded" in refusal(*(f"--lora-modules=a={folder}" for folder in folders), status=1)
