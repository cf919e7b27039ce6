"""The other engines, each at its best settings, on its own conversion of the same checkpoint."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from bench.engines import OFFLINE, BenchError, Engine, LineEngine, Room, Server
from support.sources import digest

THREADS = len(os.sched_getaffinity(0))


def converted(checkpoint: Path, cache: Path, name: str, command: Callable[[Path], Sequence[object]]) -> Path:
    """The file or folder that `command` writes, made once for these weights."""
    weights = [(path.resolve(), path.stat().st_mtime_ns) for path in sorted(checkpoint.glob("*.safetensors"))]
    target = cache.resolve() / f"{checkpoint.name}-peers-{digest(weights)}" / name
    if not target.exists():
        print(f"Making {target}", file=sys.stderr)
        scratch = target.with_name("partial-" + name)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        done = subprocess.run(
            [*map(str, command(scratch / name))], capture_output=True, text=True, env=OFFLINE
        )
        if done.returncode:
            raise BenchError(f"could not make {name}:\n{done.stderr[-2000:]}")
        (scratch / name).rename(target)
        scratch.rmdir()
    return target


class LlamaServer(Server):
    """Its slots and context are fixed at its start, and spare ones slow it down."""

    def __init__(self, command: Sequence[object]) -> None:
        self.command, self.room = shlex.join(map(str, command)), Room()
        super().__init__(self.sized_command(), ["score", "video"])

    def sized_command(self) -> str:
        flags = ["-np", str(self.room.streams), "-c", str(self.room.tokens)]
        flags += ["--kv-unified"] if self.room.shares_prompt else []
        # On a CPU its flash attention takes twice the time or more over long prompts.
        flags += ["-fa", "off"] if self.room.tokens > 8192 else []
        return f"{self.command} {shlex.join(flags)} --port {{port}}"

    def make_room(self, room: Room) -> bool:
        if room == self.room:
            return False
        self.room = room
        self.location = self.sized_command()
        if self.child:
            self.__exit__()
            self.start()
        return True

    def count_tokens(self, text: str) -> int:
        return len(self.call("/tokenize", {"content": text})["tokens"])


def picture_tokens(checkpoint: Path) -> list[int]:
    """The least and the most."""
    config = json.loads((checkpoint / "preprocessor_config.json").read_text())
    size = config.get("size") or {"shortest_edge": config["min_pixels"], "longest_edge": config["max_pixels"]}
    token = (config["patch_size"] * config["merge_size"]) ** 2
    return [size[bound] // token for bound in ("shortest_edge", "longest_edge")]


def llama_cpp(checkpoint: Path, source: Path, cache: Path, kind: str) -> Engine:
    programs = source.resolve() / "build/bin"

    def convert(file: str, *flags: str) -> Path:
        script = [sys.executable, source / "convert_hf_to_gguf.py", checkpoint, *flags]
        return converted(checkpoint, cache, file, lambda out: [*script, "--outfile", out])

    model = whole = convert("f16.gguf", "--outtype", "f16")
    if kind != "f16":
        quantize = programs / "llama-quantize"
        model = converted(checkpoint, cache, f"{kind}.gguf", lambda out: [quantize, whole, out, kind])
    tower_kind = "f16" if kind == "f16" else "q8_0"
    tower = convert(f"mmproj-{tower_kind}.gguf", "--mmproj", "--outtype", tower_kind)
    least, most = picture_tokens(checkpoint)
    flags = ["--image-min-tokens", least, "--image-max-tokens", most, "-t", THREADS, "--cache-ram", 0]
    return LlamaServer([programs / "llama-server", "-m", model, "--mmproj", tower, "--offline", *flags])


def openvino(checkpoint: Path, venv: Path, cache: Path, kind: str) -> Engine:
    python = venv / "bin/python"
    export = [venv / "bin/optimum-cli", "export", "openvino", "--task", "image-text-to-text"]
    export += ["-m", checkpoint, "--weight-format", "fp16"]
    folder = converted(checkpoint, cache, "openvino-fp16", lambda out: [*export, out])
    if kind != "fp16":
        compress = [python, "-m", "bench.openvino_compress", folder, kind.removeprefix("int")]
        folder = converted(checkpoint, cache, f"openvino-{kind}", lambda out: [*compress, out])
    # By default it rounds keys and values to 8 bits, whatever the weights have.
    properties = {"KV_CACHE_PRECISION": "f16"} if kind == "fp16" else {}
    command = [python, "-m", "bench.openvino_batch", folder, json.dumps(properties)]
    return LineEngine(command, ["score", "tokenize", "video"])  # that video took it over 13 GB


def vllm(checkpoint: Path, program: Path, dtype: str) -> Engine:
    settings = ["VLLM_HOST_IP=127.0.0.1", "VLLM_CPU_NUM_OF_RESERVED_CPU=0", "VLLM_CPU_KVCACHE_SPACE=4"]
    flags = ["--dtype", dtype, "--max-model-len", "16384", "--generation-config", "vllm", "--enforce-eager"]
    command = ["env", *settings, str(program), "serve", str(checkpoint), "--host", "127.0.0.1", *flags]
    return Server(shlex.join(command) + " --port {port}")


def transformers(checkpoint: Path, dtype: str) -> Engine:
    command = [sys.executable, "-m", "bench.transformers_batch", checkpoint, dtype]
    return LineEngine(command, ["long-decode"])  # it keeps no prompt from one request to the next
