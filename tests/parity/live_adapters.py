"""The adapters tier: adapters that PEFT itself creates and saves, on a tiny checkpoint of each family."""

import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from parity import cases
from parity.scores import Result, compare
from support import media
from support.checkpoints import write_checkpoint
from support.families import FAMILIES, Family
from support.program import Json, Program

CASES = ("text", "images", "frames")
LINEARS = r".*\.(\w*proj|qkv|\w*fc\d|mlp\.[02])"
EMBEDDINGS = ["embed_tokens", "lm_head"]


def lora_options(family: Family) -> dict[str, Json]:
    """Arguments of LoraConfig, by name."""
    patterns = {"rank_pattern": {"q_proj": 7, r"1\.mlp\..*": 2}, "alpha_pattern": {"proj": 2, "down_proj": 3}}
    kinds: dict[str, Json] = {
        "all-linear": {"target_modules": "all-linear", "use_rslora": True, **patterns},
        "dora": {"target_modules": rf"{LINEARS}|.*embed_tokens|lm_head|.*pos_embed", "use_dora": True},
        "embeddings": {"target_modules": EMBEDDINGS},
        "saved": {
            "target_modules": ["q_proj", "qkv"],
            "bias": "all",
            "modules_to_save": ["merger", "norm1", "input_layernorm", "lm_head"],
        },
    }
    if family.vision:
        kinds["lora-bias"] = {"target_modules": ["qkv", "attn.proj"], "lora_bias": True, "bias": "lora_only"}
    if family.text["tie_word_embeddings"]:
        kinds["tied"] = {"target_modules": EMBEDDINGS, "ensure_weight_tying": True}
        kinds["tied-saved"] = {
            "target_modules": ["v_proj"],
            "modules_to_save": EMBEDDINGS,
            "ensure_weight_tying": True,
        }
    if "num_experts" in family.text:
        parameters = ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"]
        kinds["experts"] = {"target_modules": [], "target_parameters": parameters, **patterns}
    return kinds


@dataclass(frozen=True)
class AdapterSubject:
    name: str
    family: str
    options: Json

    def measure(self, qvl: Program, top: int) -> tuple[dict[str, Result], float]:
        """The results of serving the adapter, and peft_reference.merge_error."""
        from parity import peft_reference

        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            checkpoint = write_checkpoint(folder / "model", self.family)
            adapter = peft_reference.train_at_random(folder / "adapter", checkpoint, self.options)
            standard = cases.standard_cases(checkpoint, cases.drawn_pictures(folder), media.LOSSLESS, folder)
            requests = {name: request | {"model": "a"} for name, request in standard.items() if name in CASES}
            references = peft_reference.adapted_references(checkpoint, adapter, requests, top)
            results = compare(qvl, checkpoint, requests, references, "--lora-modules", f"a={adapter}")
            qvl("merge", "-m", checkpoint, "--adapter", adapter, "--out", folder / "merged")
            return results, peft_reference.merge_error(checkpoint, adapter, folder / "merged")


ADAPTER_SUBJECTS = [
    AdapterSubject(f"adapters/{name}+{kind}", name, options)
    for name, family in FAMILIES.items()
    for kind, options in lora_options(family).items()
]


def select_adapters(word: str) -> list[AdapterSubject]:
    return [subject for subject in ADAPTER_SUBJECTS if word == "adapters" or fnmatch(subject.name, word)]
