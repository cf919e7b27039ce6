"""After any update, an engine answers as a fresh one on those weights. A bad update changes nothing."""

import hashlib
import shutil

import numpy as np
import pytest
from live_support import TEXT, TINY, only, refused

from support import adapters
from support.adapters import read_checkpoint, write_adapter
from support.checkpoints import encode, old_name, write_checkpoint
from support.weights import noise

MOE = "qwen3_vl_moe"
SMALL_TOWER = {"depth": 1, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
NORM = "model.norm.weight"
EMBEDDING = "model.embed_tokens.weight"


def test_full_updates_in_every_form_equal_a_fresh_engine(bench, checkpoint):
    old, requests = checkpoint(MOE), (TEXT, bench.look)
    before, after = bench.fresh(old, *requests), bench.fresh(checkpoint(MOE, seed=1), *requests)
    assert all(a != b for a, b in zip(before, after, strict=True))
    with bench.engine(old) as engine:
        assert engine.answers(*requests) == before
        listing = engine("weights")["tensors"]
        engine.update(read_checkpoint(checkpoint(MOE, seed=1, experts="v5", naming="old")), "f32")
        assert engine.answers(*requests) == after
        with engine.updating() as update:
            update.write(read_checkpoint(checkpoint(MOE, experts="separate")))
            update("commit")
        assert engine.answers(*requests) == before
        assert engine("weights")["tensors"] == listing
        engine.update_from(checkpoint(MOE, seed=1, dtype="f16", shards=3))
        assert engine.answers(*requests) == after


@pytest.mark.parametrize("staging", ["memory", "disk"])
def test_parts_of_stacked_matrices_change_alone(cpu, checkpoint, staging):
    weights, new = (read_checkpoint(checkpoint(MOE, seed=seed, experts="separate")) for seed in (0, 1))
    steps = [
        ("layers.0.self_attn.k_proj.weight", "layers.1.mlp.up_proj.weight", "mlp.gate.weight"),
        tuple(f"layers.0.mlp.experts.{expert}.gate_proj.weight" for expert in range(4)),
        ("blocks.0.attn.qkv.bias",),
        ("pos_embed.weight", "patch_embed.proj.weight", "layers.0.self_attn.q_proj.weight"),
    ]
    with cpu.engine(checkpoint(MOE), "update_staging", staging) as engine:
        seen = [engine.answers(TEXT, cpu.look)]
        for endings in steps:
            # These values need all of float32.
            change = {name: values * np.float32(1.0001) for name, values in only(new, *endings).items()}
            weights |= change
            engine.update(change, "f32")
            seen.append(engine.answers(TEXT, cpu.look))
            assert seen[-2] != seen[-1] == cpu.fresh(cpu.folder(checkpoint(MOE), weights), TEXT, cpu.look)
        assert any("qvl-weights" in line for line in cpu.probe.mappings()) == (staging == "disk")
        # The first two steps left the tower alone.
        metrics = engine("metrics")
        assert [line[-2:] for line in metrics.splitlines() if line.startswith("qvl:tower_runs")] == [" 3"]


def test_quantised_weights_follow_updates_and_sleep(cpu, checkpoint):
    old, new, quant = checkpoint(MOE), checkpoint(MOE, seed=1), ("quant", "q4")
    after = cpu.fresh(new, TEXT, cpu.look, options=quant)
    assert after != cpu.fresh(new, TEXT, cpu.look)
    with cpu.engine(old, *quant) as engine:
        engine.update(read_checkpoint(new))
        assert engine.answers(TEXT, cpu.look) == after
        engine("sleep", 1)
        engine("wake")
        assert engine.answers(TEXT, cpu.look) == after


@pytest.mark.parametrize(("width", "square"), [(48, "gate_up_proj"), (96, "down_proj")])
def test_a_square_expert_tensor_needs_its_partner(cpu, checkpoint, width, square):
    def model(**options):
        return checkpoint(MOE, text={"moe_intermediate_size": width, **TINY}, **options)

    other = "down_proj" if square == "gate_up_proj" else "gate_up_proj"
    new, published = read_checkpoint(model(seed=1, experts="v5")), read_checkpoint(model(seed=1))
    with cpu.engine(model()) as engine:
        with refused(f"invalid: .*experts.{square} is square"):
            engine.update(only(new, square))
        with engine.updating() as update:
            update.add(only(new, square))
            assert update("stage") == {"staged": 1}
        engine.update(only(new, other))
        weights = read_checkpoint(model()) | only(published, square, other)
        assert engine.answers(TEXT) == cpu.fresh(cpu.folder(model(), weights), TEXT)


def test_a_tied_head_follows_under_either_name_or_both(bench, checkpoint):
    model = checkpoint("qwen2", text=TINY)
    weights = read_checkpoint(model)
    a, b = (noise(label, *weights[EMBEDDING].shape).astype(np.float32) for label in "ab")
    with bench.engine(model) as engine:
        for sent in ({EMBEDDING: a}, {"lm_head.weight": b}, {"lm_head.weight": a, EMBEDDING: a}):
            engine.update(sent, "f32")
            fresh = bench.folder(model, weights | {EMBEDDING: next(iter(sent.values()))})
            assert engine.answers(TEXT) == bench.fresh(fresh, TEXT)
            assert "lm_head.weight" not in engine("weights")["tensors"]
        engine.update(parted := {EMBEDDING: a, "lm_head.weight": b}, "f32")
        assert engine.answers(TEXT) == bench.fresh(bench.folder(model, weights | parted), TEXT)
        assert engine("weights")["tensors"]["lm_head.weight"]["sha256"] == hashlib.sha256(b).hexdigest()


def test_trainers_wrappers_are_no_part_of_a_name(cpu, checkpoint):
    def wrapped(name):
        module, _, leaf = name.rpartition(".")
        module = module.replace("layers.0.", "layers.0._fsdp_wrapped_module._checkpoint_wrapped_module.")
        inner = "modules_to_save.default" if "norm" in name else "base_layer"
        return f"module._orig_mod.base_model.model.{module}.{inner}.{leaf}"

    new = checkpoint("qwen2", text=TINY, seed=1)
    tensors = {wrapped(name): values for name, values in read_checkpoint(new).items()}
    with cpu.engine(checkpoint("qwen2", text=TINY)) as engine:
        engine.update(tensors | {"model.rotary_emb.inv_freq": np.ones(8, np.float32)})
        assert engine.answers(TEXT) == cpu.fresh(new, TEXT)


def test_digests_are_of_the_checkpoints_tensors_however_they_came(cpu, checkpoint):
    def listed(tensors, dtype):
        return {
            name: {
                "dtype": dtype.upper(),
                "shape": list(values.shape),
                "sha256": hashlib.sha256(encode(values, dtype)).hexdigest(),
            }
            for name, values in tensors.items()
        }

    weights = read_checkpoint(checkpoint(MOE))
    same = only(read_checkpoint(checkpoint(MOE, experts="separate")), "layers.0.mlp.experts.2.up_proj.weight")
    with cpu.engine(checkpoint(MOE)) as engine:
        assert engine("weights") == {"weight_version": engine.version(), "tensors": listed(weights, "bf16")}
        engine.update(same | only(weights, "merger.norm.bias"), "f16")
        mixed = listed(only(weights, "layers.0.mlp.experts.gate_up_proj"), "f32")
        expected = listed(weights, "bf16") | mixed | listed(only(weights, "merger.norm.bias"), "f16")
        assert engine("weights")["tensors"] == expected


def test_adapters_follow_the_base_weights_and_a_sleep(bench, checkpoint, tmp_path):
    def save_the_base_norm(draft):
        draft.tensors[adapters.PREFIX + norm] = read_checkpoint(old)[norm]

    old, new = (checkpoint("qwen3_vl", text=TINY, vision=SMALL_TOWER, seed=s) for s in (0, 1))
    norm = "model.language_model.norm.weight"
    kinds = {
        "plain": {},
        "dora": {"use_dora": True, "targets": f"{adapters.DECODER_LINEARS}|{adapters.EMBEDDING}"},
        "positions": {"targets": adapters.POSITIONS},
        "replaced": {"targets": adapters.HEAD, "modules_to_save": ["k_proj"], "bias": "all"},
        "unchanged": {"edit": save_the_base_norm},
    }
    folders = {name: write_adapter(tmp_path / name, old, **options) for name, options in kinds.items()}
    modules = tuple(word for name, folder in folders.items() for word in ("lora_modules", f"{name}={folder}"))
    requests = [(bench.look if name == "positions" else TEXT) | {"model": name} for name in kinds]
    expected = bench.fresh(new, *requests, options=modules)
    with bench.engine(old, *modules) as engine:
        for folder in folders.values():
            shutil.rmtree(folder)
        engine.answers(*requests)
        engine("pause", 2)
        waiting = engine.submit(requests[1])
        engine("unload", "dora")
        engine.update_from(new)
        engine("sleep", 1)
        engine("wake")
        engine("resume")
        assert waiting.reply()["choices"] == expected.pop(1)[0]
        del requests[1]
        assert engine.answers(*requests) == expected
        engine("sleep", 2)
        engine("wake")
        engine.update_from(old)
        engine.update_from(new)
        assert engine.answers(*requests) == expected


def test_versions_show_everywhere(cpu, checkpoint, tmp_path):
    model = checkpoint("qwen2", text=TINY)
    norm = only(read_checkpoint(model), NORM)
    with cpu.engine(model, "lora_modules", f"a={write_adapter(tmp_path / 'a', model)}") as engine:
        suffix = engine("models")["data"][1]["weight_version"].removeprefix(engine.version())
        drawn = {engine.version(), engine.update(norm), engine.update(norm)}
        assert len(drawn) == 3
        assert engine.update({}) == engine.version() in drawn

        name = 'step "7" ü'
        assert engine.update(norm, version=name) == name == engine("weights")["weight_version"]
        assert [entry["weight_version"] for entry in engine("models")["data"]] == [name, name + suffix]
        stream = TEXT | {"model": "a", "stream": True, "stream_options": {"include_usage": True}}
        assert {event["weight_version"] for event in engine.submit(stream).events()} == {name + suffix}
        assert 'qvl:weights_info{weight_version="step \\"7\\" ü",' in engine("metrics")

        fingerprint = engine("fingerprint")
        engine.update({NORM: norm[NORM] * 2}, version=name)
        assert engine("fingerprint") != fingerprint
        for bad in ("", "x" * 129):
            with refused("invalid: .*1 to 128 bytes"):
                engine.update(norm, version=bad)


def test_staged_tensors_wait_for_any_commit(cpu, checkpoint):
    old, new = checkpoint("qwen2", text=TINY), checkpoint("qwen2", text=TINY, seed=1)
    tensors = read_checkpoint(new)
    with cpu.engine(old) as engine:
        before = engine.answers(TEXT)
        for keeps in (False, True):
            with engine.updating() as update:
                update.add(only(read_checkpoint(old), NORM, EMBEDDING))
                assert update("stage") == {"staged": 2}
                update.write(tensors)
                assert update("stage") == {"staged": len(tensors)}
                update.add({NORM: tensors[NORM] * 2})  # and closed
            assert engine.answers(TEXT) == before
            if not keeps:
                engine("drop")
            engine.update({})
            assert engine.answers(TEXT) == (cpu.fresh(new, TEXT) if keeps else before)


def test_a_bad_tensor_is_refused_by_name_with_all_the_others(cpu, checkpoint):
    new = read_checkpoint(checkpoint(MOE, seed=1))
    name, fused = (
        f"model.language_model.layers.{end}" for end in ("1.mlp.up_proj.weight", "0.mlp.experts.down_proj")
    )
    good, values = only(new, "norm.weight", fused), new[name]

    def spoilt(value, at):
        copy = values.copy()
        copy.flat[at] = value
        return copy

    cases = [
        ({name.replace("up_", "upp_"): values}, "bf16", "upp_proj.weight has no place"),
        ({name.replace("layers.1", "layers.0"): values}, "bf16", "layers.0.mlp.up_proj.weight has no place"),
        ({name.replace(".weight", ".lora_A.weight"): values}, "bf16", "lora_A.weight .* merge"),
        ({name: values.T}, "bf16", rf"{name} has shape \[96, 140\], but .* \[140, 96\]"),
        ({name: values.ravel()}, "bf16", rf"{name} has shape \[13440\]"),
        (
            {fused.replace("layers.0", "layers.2"): new[fused][1:]},
            "bf16",
            r"down_proj has shape \[5, 56, 96\]",
        ),
        ({name: values, old_name(name): values}, "bf16", "gives layers.1.mlp.up_proj.weight a second time"),
        ({fused.replace("down_proj", "5.down_proj.weight"): new[fused][0].T}, "bf16", "a second time"),
        ({name: spoilt(np.nan, 7001)}, "bf16", f"{name} holds NaN"),
        ({name: spoilt(np.inf, 0)}, "f16", f"{name} holds NaN"),
        ({name: spoilt(-np.inf, -1)}, "f32", f"{name} holds NaN"),
    ]
    with cpu.engine(checkpoint(MOE)) as engine:
        before = engine("weights"), engine.answers(TEXT)
        for bad, dtype, words in cases:
            for way in ("add", "write"):
                with engine.updating() as update:
                    with refused(f"invalid: .*{words}"):
                        getattr(update, way)(good | bad, dtype)
                    for verb in ("stage", "commit"):
                        with refused(words):
                            update(verb)
        engine.update({})
        assert (engine("weights"), engine.answers(TEXT)) == before


def test_a_checkpoint_of_another_model_or_without_a_tensor_is_refused(cpu, checkpoint, tmp_path):
    lacking = write_checkpoint(tmp_path / "a", "qwen2", text=TINY, edit=lambda draft: draft.tensors.pop(NORM))
    with cpu.engine(checkpoint("qwen2", text=TINY)) as engine:
        version = engine.version()
        for folder, words in (
            (lacking, "lack the tensor norm.weight"),
            (checkpoint("qwen2", text=TINY | {"rope_theta": 1e4}), "RoPE"),
            (checkpoint("qwen2"), "layers.1.* has no place"),
        ):
            with refused(words):
                engine.update_from(folder)
        assert engine.version() == version


def test_a_stream_may_be_cut_anywhere_but_must_end(cpu, checkpoint, tmp_path):
    model = checkpoint("qwen2", text=TINY)
    change = only(read_checkpoint(checkpoint("qwen2", text=TINY, seed=1)), "norm.weight", "k_proj.bias")
    stream = cpu.probe.save(change, "f32")
    with cpu.engine(model) as engine:
        before = engine("weights"), engine.answers(TEXT)
        assert engine("prefixes", stream) == stream.stat().st_size - 1
        for extra in (b"\0", b"\xff" * 20):
            (tmp_path / "long").write_bytes(stream.read_bytes() + extra)
            with engine.updating() as update, refused("what follows the last tensor"):
                update.write(tmp_path / "long")
                update("commit")
        engine.update({})
        assert (engine("weights"), engine.answers(TEXT)) == before

        singles = [cpu.probe.save({name: values}).read_bytes() for name, values in change.items()]
        (tmp_path / "several").write_bytes(b"".join(singles))
        expected = cpu.fresh(cpu.folder(model, read_checkpoint(model) | change), TEXT)
        for path, piece in ((stream, 1), (tmp_path / "several", 333)):
            engine.update_from(model)
            with engine.updating() as update:
                update.write(path, piece=piece)
                update("commit")
            assert engine.answers(TEXT) == expected


def test_fixed_weights_stay_fixed(cpu, checkpoint):
    with cpu.engine(checkpoint("qwen2", text=TINY), "fixed_weights", "true") as engine:
        for call in (("begin",), ("sleep", 1)):
            with refused("unsupported: .*fixed_weights"):
                engine(*call)
