"""Drives text_probe, and builds what the tests compare it with."""

import json
import random
import subprocess
import unicodedata
from datetime import datetime
from functools import cache
from pathlib import Path

import jinja2
import jinja2.ext
import jinja2.sandbox
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    "qwen2": QWEN_PATTERN,
    "qwen3_5": QWEN_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}"),
    "llama3": QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
}
CONTROL = [
    f"<|{name}|>"
    for name in (
        "endoftext im_start im_end vision_start vision_end vision_pad image_pad video_pad".split()  # noqa: SIM905
    )
]
FRAGMENTS = [
    *["the", " the", " cat", "Hello", "world", "'s", "'LL", "'ſ", "don't", "aaaa", "aaaaaaa", "_", "#", "##"],
    *["1", "23", "2024", "3.14", "½", "٣", "²", "Ⅷ", ".", ", ", "!?", '"', "\\", "<", "|", "|>", "<|im_"],
    *[" ", "  ", "\n", "\r\n", "\n\n", "\t", "\0", "\x1c", "\x85", "\xa0", "\u180e", "\u2028", "\u3000"],
    *[
        "é",
        "e\u0301",
        "\u0323",
        "\u0307",
        "\u0338",
        "\u212b",
        "\u0958",
        "가",
        "\u1100\u1161",
        "\u11a7",
        "\u11a8",
    ],
    *["你好", "世界", "。", "привет", "مرحبا", "नमस्ते", "😀", "👩\u200d💻", "\ufffd", "\ufeff", "\U0010ffff"],
    *["<think>", "</think>", "<|box_start|>", *CONTROL[:3]],
]


def ask(build_dir: Path, folder: Path, requests: list[dict]) -> list[dict]:
    """The probe's replies, one for each request."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    command = [build_dir / "tests" / "text_probe", folder]
    done = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    replies = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(replies) == len(requests)
    return replies


@cache
def settled_characters() -> str:
    """Those of Unicode 3.2, on which the tables of every library here agree."""
    old = unicodedata.ucd_3_2_0
    return "".join(c for c in map(chr, range(0x20400)) if old.category(c) not in ("Cn", "Cs", "Co"))


def random_texts(seed: int, count: int, extra: tuple[str, ...] = ()) -> list[str]:
    rng = random.Random(seed)
    characters = settled_characters()
    pools = [FRAGMENTS] * 5 + [characters[:6000], characters] + [extra] * (3 if extra else 0)
    return ["".join(rng.choice(rng.choice(pools)) for _ in range(rng.randrange(24))) for _ in range(count)]


def assemble(family: str, model: models.BPE) -> Tokenizer:
    """`model` inside the family's pipeline."""
    tokenizer = Tokenizer(model)
    if family.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    if family in PATTERNS:
        first = pre_tokenizers.Split(Regex(PATTERNS[family]), "isolated")
    else:
        first = pre_tokenizers.Digits(individual_digits=family == "smollm2")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family not in PATTERNS)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def train(family: str, *, added: bool = True) -> Tokenizer:
    """A small tokenizer. Like the real one, smollm2 has no token for some bytes."""
    tokenizer = assemble(family, models.BPE())
    alphabet = [] if family == "smollm2" else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(random_texts(0, 600), trainer)
    if added:
        tokenizer.add_special_tokens([*CONTROL, "<|box_start|>"])
        tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


class Generation(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser):
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def raise_exception(message):
    raise jinja2.TemplateError(message)


def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@cache
def jinja_template(source: str) -> jinja2.Template:
    """Compiled with the settings that transformers uses."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals |= {
        "raise_exception": raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        "tools": None,
        "documents": None,
    }
    return environment.from_string(source)


def jinja_render(source: str, variables: dict) -> str | None:
    """jinja2's output, or None if it fails."""
    try:
        return jinja_template(source).render(variables)
    except (jinja2.TemplateError, ArithmeticError, SyntaxError, TypeError, ValueError):
        return None
