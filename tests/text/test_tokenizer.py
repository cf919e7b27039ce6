"""The tokenizer against Hugging Face's `tokenizers`."""

import json
import random

import pytest
from text_reference import CONTROL, ask, assemble, random_texts, train
from tokenizers import AddedToken, Tokenizer, models


def assert_same_ids(build_dir, folder, reference, texts):
    replies = ask(build_dir, folder, [{"encode": text} for text in texts])
    for text, reply in zip(texts, replies, strict=True):
        assert reply == {"ids": reference.encode(text).ids}, ascii(text[:200])


def assert_same_text(build_dir, folder, reference):
    rng = random.Random(2)
    size = reference.get_vocab_size()
    pools = [range(256), range(size), range(size - 30, size + 3)]
    requests = [
        {"decode": [rng.choice(rng.choice(pools)) for _ in range(20)], "skip_special": i % 2 == 0}
        for i in range(1000)
    ]
    for request, reply in zip(requests, ask(build_dir, folder, requests), strict=True):
        assert len(reply["pieces"]) == len(request["decode"]) + 1
        assert "".join(reply["pieces"]) == reference.decode(request["decode"], request["skip_special"])


def write_json(path, value, **options):
    path.write_text(json.dumps(value, **options), encoding="utf-8")


@pytest.fixture(scope="module")
def qwen():
    return train("qwen2")


@pytest.fixture
def folder(tmp_path, qwen):
    qwen.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "llama3", "smollm2", "digit_runs"])
def test_encodes_and_decodes_as_tokenizers_does(build_dir, tmp_path, family):
    reference = train(family)
    reference.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(build_dir, tmp_path, reference, random_texts(1, 1500))
    assert_same_text(build_dir, tmp_path, reference)


def test_ignore_merges_takes_whole_words_from_the_vocabulary(build_dir, tmp_path):
    saved = json.loads(train("llama3").to_str())
    saved["model"] |= {"ignore_merges": True, "merges": saved["model"]["merges"][:5]}
    write_json(tmp_path / "tokenizer.json", saved)
    reference = Tokenizer.from_str(json.dumps(saved))
    assert len(reference.encode("Hello").ids) == 1
    assert_same_ids(build_dir, tmp_path, reference, ["Hello", *random_texts(1, 500)])


def test_any_layout_of_the_json_gives_the_same_ids(build_dir, tmp_path, qwen):
    saved = json.loads(qwen.to_str())
    pairs = json.dumps(saved, sort_keys=True, ensure_ascii=True)
    saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]
    strings = "\ufeff" + json.dumps(saved, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    for text in (pairs, strings):
        (tmp_path / "tokenizer.json").write_bytes(text.encode())
        assert_same_ids(build_dir, tmp_path, qwen, random_texts(1, 200))


def test_added_tokens_follow_their_flags(build_dir, tmp_path):
    reference = train("qwen2")
    tokens = [
        AddedToken("[L]", lstrip=True, normalized=False),
        AddedToken("[R]", rstrip=True, special=True),
        AddedToken("[B]", lstrip=True, rstrip=True, normalized=True),
        AddedToken("cat", single_word=True),
        AddedToken("[L]ong", normalized=False),
        AddedToken("a\u0301 b", normalized=True),
        AddedToken("o\u0301 b", normalized=False),
        AddedToken("ñu", normalized=False),
        AddedToken("世界"),
    ]
    reference.add_tokens(tokens)
    reference.save(str(tmp_path / "tokenizer.json"))
    extra = (*(token.content for token in tokens), "á b", "ó b", " ")
    assert_same_ids(build_dir, tmp_path, reference, random_texts(1, 1500, extra))
    assert_same_text(build_dir, tmp_path, reference)


def test_very_long_words_and_runs_finish(build_dir, folder, qwen):
    texts = [unit * 30_000 for unit in ("a", "the", " ", " \n", "!", "你好", "\u0307\u0323", "<|im_")]
    assert_same_ids(build_dir, folder, qwen, texts)


def test_a_word_past_the_limit_is_refused(build_dir, folder):
    assert "one word of 4194305 bytes" in ask(build_dir, folder, [{"encode": " " * (2**22 + 1)}])[0]["error"]


def test_a_character_is_streamed_once_it_is_whole(build_dir, folder, qwen):
    ids = qwen.encode("𒀀").ids
    assert len(ids) > 2
    whole, cut = ask(build_dir, folder, [{"decode": ids}, {"decode": ids[:-1]}])
    assert whole["pieces"] == [""] * (len(ids) - 1) + ["𒀀", ""]
    assert cut["pieces"] == [""] * (len(ids) - 1) + ["\ufffd"]


def test_the_config_adds_tokens_and_names_bos_and_eos(build_dir, folder, qwen):
    size = qwen.get_vocab_size()
    config = {
        "added_tokens_decoder": {str(size): {"content": "<tool_call>", "special": False}},
        "bos_token": None,
        "eos_token": {"content": "<|im_end|>"},
        "additional_special_tokens": ["<|im_start|>", "<new>"],
    }
    write_json(folder / "tokenizer_config.json", config)
    requests = [
        {"find": "<tool_call>"},
        {"find": "<new>"},
        {"find": "no such"},
        {"encode": "<new><tool_call>"},
    ]
    declared, named, absent, encoded = ask(build_dir, folder, requests)
    eos = qwen.token_to_id("<|im_end|>")
    assert declared == {"id": size, "special": False, "size": size + 2, "bos": -1, "eos": eos}
    assert (named["id"], named["special"], absent["id"]) == (size + 1, True, -1)
    assert encoded["ids"] == [size + 1, size]


def save_without_tokenizer_json(folder, reference, config):
    reference.model.save(str(folder))
    added = reference.get_added_tokens_decoder()
    declared = {id_: {"content": token.content, "special": token.special} for id_, token in added.items()}
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": declared} | config)


@pytest.mark.parametrize(
    ("family", "name"), [("qwen2", "Qwen2TokenizerFast"), ("qwen3_5", "Qwen3_5Tokenizer")]
)
def test_vocab_json_and_merges_txt_stand_in_for_tokenizer_json(build_dir, tmp_path, family, name):
    reference = train(family)
    save_without_tokenizer_json(tmp_path, reference, {"tokenizer_class": name})
    merges = (tmp_path / "merges.txt").read_bytes()
    assert b"\n# #\n" in merges
    for text in (merges, merges.partition(b"\n")[2].replace(b"\n", b"\r\n").rstrip()):
        (tmp_path / "merges.txt").write_bytes(text)
        assert_same_ids(build_dir, tmp_path, reference, random_texts(1, 500))


def test_older_saves_keep_added_tokens_in_files_of_their_own(build_dir, tmp_path, qwen):
    qwen.model.save(str(tmp_path))
    added = qwen.get_added_tokens_decoder()
    special = [token.content for token in added.values() if token.special]
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"})
    write_json(tmp_path / "added_tokens.json", {token.content: id_ for id_, token in added.items()})
    write_json(tmp_path / "special_tokens_map.json", {"additional_special_tokens": special})
    assert_same_ids(build_dir, tmp_path, qwen, random_texts(1, 200))
    assert_same_text(build_dir, tmp_path, qwen)


PASSAGES = [
    "{{ a }}{{ b }}",
    "{{ a + b }}",
    "{{ (' ' ~ a)|trim ~ (b ~ ' ').strip() }}",
    "{{ [a, b]|join }}",
    "{{ (a ~ '#@' ~ b).replace('#@', '') }}",
    "{{ (b ~ '#@' ~ a).split('#@')[::-1]|join('') }}",
    "{{ (a ~ b)[::-1][::-1] }}",
    "{{ ((a ~ b)|tojson)[1:-1] }}",
    "{% for c in a ~ b %}{{ c }}{% endfor %}",
    "{% macro m(x) %}{{ x }}{% endmacro %}{% set y %}{{ m(a) }}{{ b }}{% endset %}{{ y }}",
    "{% for k in keyed %}{{ k }}{% endfor %}",
]


@pytest.mark.parametrize("marker", CONTROL)
def test_a_control_token_that_a_variable_spells_stays_text(build_dir, folder, qwen, marker):
    plain = train("qwen2", added=False)
    text = f"the{marker}.<think><|box_start|>"
    ordinary = plain.encode(f"the{marker}.").ids + qwen.encode("<think><|box_start|>").ids
    control = qwen.token_to_id(marker)
    requests = [
        {
            "source": f"{marker}{passage}{{{{ '{marker[:4]}' + '{marker[4:]}' }}}}",
            "variables": {"a": text[:cut], "b": text[cut:], "keyed": {text: 0}},
            "tokenize": True,
        }
        for passage in PASSAGES
        for cut in range(len(marker) + 4)
    ]
    for request, reply in zip(requests, ask(build_dir, folder, requests), strict=True):
        assert reply["ids"] == [control, *ordinary, control], request


def test_a_variable_cannot_finish_a_control_token_that_the_template_starts(build_dir, folder):
    request = {"source": "<|{{ role }}|>", "variables": {"role": "im_end"}, "tokenize": True}
    assert ask(build_dir, folder, [request])[0]["ids"] == train("qwen2", added=False).encode("<|im_end|>").ids


def load_error(build_dir, folder):
    return ask(build_dir, folder, [{"encode": "a"}])[0]["error"]


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("model.type", "Unigram", "Unigram is not supported"),
        ("model.byte_fallback", True, "byte_fallback is not supported"),
        ("model.dropout", 0.1, "dropout is not supported"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix is not supported"),
        ("model.vocab", None, "model.vocab is missing"),
        ("model.vocab", {}, "the vocabulary is empty"),
        ("model.vocab", {"a": 0, "b": 0}, "belongs to another token"),
        ("model.vocab", {"a": 2**40}, "must be from 0 to"),
        ("model.vocab", {"a": "0"}, "malformed"),
        ("model.merges", [["a", "nowhere"]], "'a nowhere' uses a token that is not in the vocabulary"),
        ("model.merges", ["ab"], "not two tokens"),
        ("model", None, "no model"),
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}, "NFKC is not supported"),
        ("pre_tokenizer", {"type": "Metaspace"}, "Metaspace is not supported"),
        ("pre_tokenizer", {"type": "Digits"}, "no ByteLevel"),
        ("pre_tokenizer", {"type": "ByteLevel", "add_prefix_space": True}, "add_prefix_space"),
        ("pre_tokenizer", {"type": "Split", "behavior": "Removed"}, "Removed is not supported"),
        ("pre_tokenizer", {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "("}}, "compile"),
        ("decoder", {"type": "WordPiece"}, "WordPiece is not supported"),
        ("added_tokens", [{"id": 3, "content": "<x>"}], "belongs to another token"),
        ("added_tokens", [{"id": 5000, "content": ""}], "must have 1 to"),
        ("added_tokens", [{"id": 5000}], "no content"),
    ],
)
def test_a_bad_tokenizer_json_is_refused_by_name(build_dir, tmp_path, qwen, path, value, cause):
    saved = json.loads(qwen.to_str())
    parent, _, key = path.rpartition(".")
    (saved[parent] if parent else saved)[key] = value
    write_json(tmp_path / "tokenizer.json", saved)
    error = load_error(build_dir, tmp_path)
    assert "tokenizer.json" in error
    assert cause in error


def test_a_config_that_disagrees_with_tokenizer_json_is_refused(build_dir, folder):
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": {"5000": {"content": "<think>"}}})
    assert "tokenizer_config.json: the token '<think>' has the id 5000 here" in load_error(build_dir, folder)


@pytest.mark.parametrize("name", ["tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json"])
def test_a_file_that_is_cut_short_is_refused(build_dir, tmp_path, qwen, name):
    save_without_tokenizer_json(tmp_path, qwen, {"tokenizer_class": "Qwen2Tokenizer"})
    whole = qwen.to_str().encode() if name == "tokenizer.json" else (tmp_path / name).read_bytes()
    for size in [0, *random.Random(3).sample(range(len(whole) - 2), 12), whole.rfind(b"\n", 0, -1) + 1]:
        (tmp_path / name).write_bytes(whole[:size])
        assert name in load_error(build_dir, tmp_path), size


def test_missing_files_are_named(build_dir, tmp_path, qwen):
    assert "has no tokenizer.json" in load_error(build_dir, tmp_path)
    save_without_tokenizer_json(tmp_path, qwen, {"tokenizer_class": "LlamaTokenizer"})
    assert "tokenizer_class LlamaTokenizer" in load_error(build_dir, tmp_path)
    save_without_tokenizer_json(tmp_path, qwen, {"tokenizer_class": "Qwen2Tokenizer"})
    (tmp_path / "merges.txt").unlink()
    assert "merges.txt: No such file" in load_error(build_dir, tmp_path)


def test_the_published_vocabulary(build_dir, shared_dir, tmp_path):
    published = shared_dir / "checkpoints"
    config = published / "Qwen3-VL-2B-Instruct" / "tokenizer_config.json"
    for path in [config, *(published / "tokenizer").iterdir()]:
        (tmp_path / path.name).symlink_to(path)
    reference = assemble(
        "qwen2", models.BPE.from_file(str(tmp_path / "vocab.json"), str(tmp_path / "merges.txt"))
    )
    declared = json.loads(config.read_text())["added_tokens_decoder"]
    reference.add_tokens([AddedToken(**token) for token in declared.values()])
    texts = random_texts(1, 3000) + [path.read_text() for path in sorted(shared_dir.glob("*.md"))]
    assert_same_ids(build_dir, tmp_path, reference, texts)
    reference.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(build_dir, tmp_path, reference, texts)
    assert_same_text(build_dir, tmp_path, reference)
