"""tensor_set_open and checkpoint_fingerprint, on the safetensors library's files and on damaged ones."""

import hashlib
import json
import struct

import numpy as np
import pytest
from checkpoint_probe import Kind, probe
from safetensors.numpy import save_file

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
ONES = np.ones(2, np.float32)


@pytest.fixture
def open_set(build_dir, tmp_path):
    return lambda: probe(build_dir, "tensors", tmp_path)


def raw_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(start, end, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def write_shards(folder, weight_map=None):
    save_file({"a": ONES, "b": ONES}, folder / FIRST)
    save_file({"c": ONES}, folder / SECOND)
    (folder / INDEX).write_text(
        json.dumps({"weight_map": weight_map or {"a": FIRST, "b": FIRST, "c": SECOND}})
    )


def test_reads_what_the_library_wrote(open_set, tmp_path):
    values = np.arange(24).reshape(2, 3, 4)
    tensors = {name: values.astype(name) for name in ("float32", "float16", "int64", "uint8")}
    tensors |= {"scalar": np.array(3, np.float32), "empty": np.zeros((0, 4), np.float32)}
    save_file(tensors, tmp_path / SINGLE, metadata={"format": "pt"})
    found = open_set().value
    assert list(found) == sorted(tensors)
    for name, tensor in tensors.items():
        assert found[name]["shape"] == list(tensor.shape)
        assert found[name]["tail_sha256"] == hashlib.sha256(tensor.tobytes()).hexdigest()
    assert [found[name]["dtype"] for name in ("float32", "float16", "int64")] == [0, 1, 3]


@pytest.mark.parametrize(
    ("decoder", "tower", "head"),
    [
        ("model.", "visual.", ""),
        ("model.language_model.", "model.visual.", ""),
        ("language_model.model.", "visual.", "language_model."),
        ("language_model.", "visual.", ""),
        ("", "visual.", ""),
    ],
)
def test_every_naming_reduces_to_one(open_set, tmp_path, decoder, tower, head):
    stored = {
        name: decoder + name for name in ("embed_tokens.weight", "layers.0.mlp.up_proj.weight", "norm.weight")
    }
    stored |= {
        "visual.blocks.0.norm1.bias": tower + "blocks.0.norm1.bias",
        "lm_head.weight": head + "lm_head.weight",
    }
    save_file(dict.fromkeys(stored.values(), ONES), tmp_path / SINGLE)
    assert {name: tensor["stored_name"] for name, tensor in open_set().value.items()} == stored


def test_offsets_past_four_gigabytes(open_set, tmp_path):
    size = 5 << 30
    with (tmp_path / SINGLE).open("wb") as sparse:
        sparse.write(raw_file({"a": entry(0, size, [size // 4, 2], "BF16"), "b": entry(size, size + 4)}))
        sparse.seek(size, 1)
        sparse.write(b"last")
    found = open_set().value
    assert (found["a"]["bytes"], found["a"]["dtype"]) == (size, 2)
    assert found["b"]["tail_sha256"] == hashlib.sha256(b"last").hexdigest()


WHOLE = raw_file({"a": entry(0, 4)}, b"1234")
DAMAGE = {
    "empty": (b"", "truncated"),
    "cut in the header": (WHOLE[:20], "truncated"),
    "cut in the data": (WHOLE[:-1], "truncated"),
    "appended to": (WHOLE + b"5", "1 bytes after"),
    "LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    "web page": (b"<!doctype html><title>Log in</title>", "not in the safetensors format"),
    "zeros": (bytes(64), "not in the safetensors format"),
    "bad JSON": (raw_file(b'{"a": '), "header is damaged"),
    "list": (raw_file([]), "JSON object"),
    "repeated key": (raw_file(b'{"a": {}, "a": {}}'), "duplicate"),
    "overlap": (raw_file({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), "a and b overlap"),
    "gap": (raw_file({"a": entry(4, 8)}, bytes(8)), "before tensor a"),
    "wrong size": (raw_file({"a": entry(0, 4, [2])}, bytes(4)), "tensor a: it has 4 bytes"),
    "overflow": (raw_file({"a": entry(0, 0, [2**32, 2**32])}), "tensor a: its shape is too large"),
    "negative size": (raw_file({"a": entry(0, 4, [-1, -1])}, bytes(4)), "tensor a: its shape"),
    "rank 9": (raw_file({"a": entry(0, 4, [1] * 9)}, bytes(4)), "tensor a: its shape"),
    "backwards": (raw_file({"a": entry(4, 0)}, bytes(4)), "tensor a: its data_offsets"),
    "unknown dtype": (raw_file({"a": entry(0, 4, dtype="Q4")}, bytes(4)), "tensor a: its dtype is Q4"),
    "no tensors": (raw_file({}), "no tensors"),
    "two namings": (raw_file({"a": entry(0, 4), "model.a": entry(4, 8)}, bytes(8)), "stored twice"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_by_name(open_set, tmp_path, damage):
    content, words = DAMAGE[damage]
    (tmp_path / SINGLE).write_bytes(content)
    open_set().assert_refused(Kind.INVALID, str(tmp_path / SINGLE), words)


def test_the_index_decides_among_shards(open_set, tmp_path):
    write_shards(tmp_path)
    save_file({"a": ONES, "old": ONES}, tmp_path / "model-00001-of-00003.safetensors")
    paths = {name: tensor["path"] for name, tensor in open_set().value.items()}
    assert paths == {"a": str(tmp_path / FIRST), "b": str(tmp_path / FIRST), "c": str(tmp_path / SECOND)}


@pytest.mark.parametrize(
    ("weight_map", "kind", "words"),
    [
        ({"a": FIRST, "c": SECOND}, Kind.INVALID, "holds tensor b"),
        ({"a": FIRST, "b": SECOND, "c": SECOND}, Kind.INVALID, "holds tensor b"),
        ({"a": FIRST, "b": FIRST, "c": SECOND, "d": SECOND}, Kind.INVALID, f"tensor d in {SECOND}"),
        (
            {"a": FIRST, "b": FIRST, "c": "third.safetensors"},
            Kind.NOT_FOUND,
            "third.safetensors, which is missing",
        ),
        ({"a": "../" + FIRST}, Kind.INVALID, "beside the index"),
        ([FIRST], Kind.INVALID, "weight_map"),
    ],
)
def test_an_index_must_agree_with_its_shards(open_set, tmp_path, weight_map, kind, words):
    write_shards(tmp_path, weight_map)
    open_set().assert_refused(kind, INDEX, words)


def test_two_saves_in_one_folder(open_set, tmp_path):
    write_shards(tmp_path)
    save_file({"new": ONES}, tmp_path / SINGLE)
    open_set().assert_refused(Kind.INVALID, "two saves")
    (tmp_path / FIRST).unlink()
    (tmp_path / SECOND).unlink()
    assert list(open_set().value) == ["new"]


def test_a_folder_without_safetensors(open_set, tmp_path):
    open_set().assert_refused(Kind.NOT_FOUND, f"has no {SINGLE}")
    (tmp_path / "pytorch_model.bin").touch()
    open_set().assert_refused(Kind.UNSUPPORTED, "pytorch_model.bin", "save_pretrained")


def test_the_fingerprint_follows_the_models_files_and_no_others(build_dir, tmp_path):
    write_shards(tmp_path)
    seen = [probe(build_dir, "fingerprint", tmp_path).value]
    (tmp_path / "replies.json").touch()
    assert probe(build_dir, "fingerprint", tmp_path).value == seen[0]
    (tmp_path / "additional_chat_templates").mkdir()
    for name in (SECOND, "config.json", "tokenizer.json", "additional_chat_templates/tool_use.jinja"):
        save_file({"c": 2 * ONES}, tmp_path / name)
        seen.append(probe(build_dir, "fingerprint", tmp_path).value)
    assert len(set(seen)) == len(seen)
