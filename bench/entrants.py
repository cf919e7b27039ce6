"""The engines that the bench knows by name, and the checkpoints that it gives them."""

import argparse
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench import comparisons, everywhere, peers
from bench.engines import Engine, Server
from parity.subjects import QWEN3, QWEN25, shallow
from support import sources

Maker = Callable[[Path], Engine]  # from a checkpoint, which it may first have to convert
QUANTS = {"qvl": 16, "qvl-q8": 8, "qvl-q4": 4}
# llama.cpp's default bound. At the checkpoint's own, a 12-megapixel photo takes each engine minutes.
PICTURE_TOKENS = 4096


@dataclass(frozen=True)
class Entrant:
    bits: int  # its precision class
    make: Maker


def qvl_flags(name: str, args: argparse.Namespace) -> list[str]:
    return [*args.qvl_flags, *(["--quant", f"q{QUANTS[name]}"] if QUANTS.get(name, 16) < 16 else [])]


def has_native_bfloat16() -> bool:
    return "bf16" in Path("/proc/cpuinfo").read_text()


def find_entrants(args: argparse.Namespace) -> dict[str, Entrant]:
    """Those that these arguments can run."""
    found: dict[str, Entrant] = {}
    for name, start in [
        *((name, comparisons.qvl_batch) for name in QUANTS),
        ("qvl-serve", comparisons.qvl_server),
        ("qvl-python", comparisons.qvl_python),
    ]:
        found[name] = Entrant(QUANTS.get(name, 16), partial(start, args.qvl, flags=qvl_flags(name, args)))
    for kind, bits in [("f16", 16), ("q8_0", 8), ("q4_0", 4)] if args.llama_cpp else []:
        make = partial(peers.llama_cpp, source=args.llama_cpp, cache=args.cache, kind=kind)
        found[f"llama.cpp-{kind}"] = Entrant(bits, make)
    for kind, bits in [("fp16", 16), ("int8", 8), ("int4", 4)] if args.openvino else []:
        make = partial(peers.openvino, venv=args.openvino, cache=args.cache, kind=kind)
        found[f"openvino-{kind}"] = Entrant(bits, make)
    for kind, dtype in [("f32", "float32"), ("bf16", "bfloat16")]:
        if args.vllm:
            found[f"vllm-{kind}"] = Entrant(16, partial(peers.vllm, program=args.vllm, dtype=dtype))
        if kind == "f32" or has_native_bfloat16():
            found[f"transformers-{kind}"] = Entrant(16, partial(peers.transformers, dtype=dtype))
    return found | dict(args.peer)


def given_peer(argument: str) -> tuple[str, Entrant]:
    """It serves what it was told to, so it is of no use for the shallow checkpoints."""
    name, _, location = argument.partition("=")
    try:
        server = Server(location, lacks=everywhere.WORKLOADS)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return name, Entrant(16, lambda _: server)


def whole_checkpoint(model: str | None, cache: Path) -> Path:
    try:
        return sources.find_checkpoint(model or sources.DEFAULT_MODEL)
    except sources.UnavailableError as error:
        if model:
            raise
        print(f"{error}\nUsing random weights of the same shapes.")
        return sources.make_checkpoint(QWEN3, (), cache)


def shallow_checkpoint(published: str, cache: Path) -> Path:
    # llama.cpp cannot convert Qwen2.5-VL's tower with fewer than three blocks.
    tower = (3, "fullatt_block_indexes=[2]") if published == QWEN25 else (2, "deepstack_visual_indexes=[0]")
    made = sources.make_checkpoint(published, shallow(2, *tower), cache)
    if published != QWEN3:
        return made
    # Every engine reads the bound on pictures from the checkpoint.
    bounded = made.with_name(f"{made.name}-{PICTURE_TOKENS}")
    if not bounded.exists():
        config = json.loads((made / "preprocessor_config.json").read_text())
        config["size"]["longest_edge"] = PICTURE_TOKENS * (config["patch_size"] * config["merge_size"]) ** 2
        partial_copy = shutil.copytree(made, made.with_name(bounded.name + ".partial"), dirs_exist_ok=True)
        (partial_copy / "preprocessor_config.json").write_text(json.dumps(config))
        partial_copy.rename(bounded)
    return bounded
