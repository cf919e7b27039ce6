"""What serving gains and costs: qvl against itself, through HTTP, with the two sides taking turns."""

import json
import shlex
import struct
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from bench import workloads
from bench.engines import Engine, LineEngine, Server, python_with
from bench.workloads import DECODE_TOKENS, about_picture, make_request, story, time_request, time_requests
from support import ranks
from support.adapters import PREFIX, draw_pair
from support.checkpoints import write_checkpoint, write_safetensors
from support.program import Json
from support.weights import Tensors

STREAMS = 8
RANK = 16
LINEARS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
TINY_REQUESTS = 300
ROW = "{:<15} {:>9} {:>9} {:<6} {:>9}  {}"

Pair = tuple[float, float]  # without, and with


def qvl_server(qvl: Path, checkpoint: Path, flags: Sequence[str]) -> Server:
    words = [str(qvl.resolve()), "serve", str(checkpoint), *flags]
    return Server(shlex.join(words) + " --port {port}")


def qvl_batch(qvl: Path, checkpoint: Path, flags: Sequence[str]) -> LineEngine:
    return LineEngine([qvl.resolve(), "batch", "-m", checkpoint, *flags, "-"], ["tokenize"])


def qvl_python(qvl: Path, checkpoint: Path, flags: Sequence[str]) -> LineEngine:
    return LineEngine([*python_with(qvl), "-m", "bench.python_batch", checkpoint, *flags])


def qvl_ranks(qvl: Path, checkpoint: Path, flags: Sequence[str]) -> LineEngine:
    """They share out the cores that one process would have."""
    return qvl_batch(qvl, checkpoint, [*flags, "--tensor-parallel-size", "2"])


def write_decoder_adapter(folder: Path, checkpoint: Path) -> None:
    """From the checkpoint's headers alone, since its weights may not fit in memory twice."""
    tensors: Tensors = {}
    for path in checkpoint.glob("model*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
        for name, entry in header.items():
            module = name.removesuffix(".weight")
            if module.rpartition(".")[2] in LINEARS and module != name and "visual." not in name:
                outputs, inputs = entry["shape"]
                pair = draw_pair(module, RANK, outputs, inputs, strength=0.01)
                tensors |= {f"{PREFIX}{module}.{ending}": values for ending, values in pair.items()}
    write_safetensors(folder / "adapter_model.safetensors", tensors, "f32")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": LINEARS}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def stream_rate(engine: Engine, count: int, serial: int) -> float:
    """Tokens a second of all the streams together, without their prompts' time."""

    def time_all(label: int, tokens: int) -> float:
        prompts = [story(f"{label}{count}{index}", serial) for index in range(count)]
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        return time_requests(engine, [make_request(text, tokens, fields=streamed) for text in prompts]).value

    return count * DECODE_TOKENS / (time_all(4, 1 + DECODE_TOKENS) - time_all(5, 1))


def streams(engine: Engine, serial: int) -> Pair:
    return stream_rate(engine, 1, serial), stream_rate(engine, STREAMS, serial)


def adapter_photo(engine: Engine, serial: int) -> Pair:
    # Two pictures, since the adapter leaves the tower alone and would find the first one encoded.
    plain = time_request(engine, about_picture(640, 480, 2 * serial), 1)
    adapted = time_request(engine, about_picture(640, 480, 2 * serial + 1), 1, fields={"model": "adapter"})
    return plain.value, adapted.value


def adapter_decode(engine: Engine, serial: int) -> Pair:
    return workloads.decode(engine, serial).value, workloads.decode(
        engine, serial, {"model": "adapter"}
    ).value


def follow_up(engine: Engine, serial: int) -> Pair:
    opening = about_picture(480, 640, serial)
    first = time_request(engine, opening, 1)
    history = [{"role": "user", "content": opening}, {"role": "assistant", "content": "A disc."}]
    messages = [*history, {"role": "user", "content": "What colour is it?"}]
    return first.value, time_request(engine, "", 1, fields={"messages": messages}).value


def constrained(engine: Engine, serial: int) -> Pair:
    """Whole requests, and each schema is new, so compiling it counts. No reply is long enough to end."""
    members = {f"name{serial}": {"type": "string"}, "count": {"type": "integer"}, "sold": {"type": "boolean"}}
    item = {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}
    fields: Json = {
        "structured_outputs": {"json": {"type": "array", "items": item, "minItems": DECODE_TOKENS}}
    }
    plain = time_request(engine, story("6", serial), DECODE_TOKENS)
    return plain.value, time_request(engine, story("7", serial), DECODE_TOKENS, fields=fields).value


def one_token(engine: Engine, serial: int) -> float:
    time.sleep(0.005)  # until the other one's threads have stopped polling
    return 1000 * time_request(engine, story("8", serial), 1).value


def streamed_token(engine: Engine, serial: int) -> float:
    """`qvl batch` does not stream, so this also counts all that the chunks cost."""
    time.sleep(0.005)
    return 1000 / workloads.decode(engine, serial, {"stream": True}).value


def largest_process_gb(engine: Engine, serial: int) -> float:
    workloads.photo(engine, serial)
    assert engine.child
    front = engine.child.process.pid
    return max(map(ranks.peak_bytes, [front, *ranks.ranks_of(front)])) / 1e9


@dataclass(frozen=True)
class Rival:
    """Another front end, which takes turns with `qvl batch`."""

    start: Callable[[Path, Path, Sequence[str]], Engine]
    measure: Callable[[Engine, int], float]
    is_tiny: bool = False  # for costs that a real model's own jitter would hide

    def pairs(self, qvl: Path, checkpoint: Path, flags: Sequence[str], serials: range) -> list[Pair]:
        with tempfile.TemporaryDirectory() as folder:
            if self.is_tiny:
                checkpoint, serials = write_checkpoint(Path(folder), "qwen3_vl"), range(TINY_REQUESTS)
            piped, rival = qvl_batch(qvl, checkpoint, flags), self.start(qvl, checkpoint, flags)
            with piped, rival:
                for engine in (piped, rival):
                    workloads.warm_up(engine, serials.start)
                return [(self.measure(piped, serial), self.measure(rival, serial)) for serial in serials]


@dataclass(frozen=True)
class Comparison:
    run: Callable[[Engine, int], Pair] | Rival
    unit: str
    result: Callable[[float, float], str]
    meaning: str


def value_of(workload: Callable[[Engine, int], workloads.Sample], engine: Engine, serial: int) -> float:
    return workload(engine, serial).value


def longer(without: float, with_it: float) -> str:
    return f"{with_it / without - 1:+.1%}"


def multiple(without: float, with_it: float) -> str:
    return f"{with_it / without:.3g}x"


def more_ms(without: float, with_it: float) -> str:
    return f"{with_it - without:+.2f} ms"


PYTHON_GOAL = "time against qvl batch; goal under 3%"
COMPARISONS = {
    "streams": Comparison(streams, "tok/s", multiple, f"{STREAMS} streams against one; goal at least 4x"),
    "adapter-photo": Comparison(adapter_photo, "s", longer, "time; goal under 10%"),
    "adapter-decode": Comparison(adapter_decode, "tok/s", lambda a, b: longer(b, a), "time; goal under 10%"),
    "follow-up": Comparison(follow_up, "s", multiple, "of the first turn's time; goal under 0.1x"),
    "constrained": Comparison(constrained, "s", longer, "time; goal under 10%"),
    "http": Comparison(
        Rival(qvl_server, one_token, True), "ms", more_ms, "against qvl batch; goal under 2 ms"
    ),
    "python-photo": Comparison(
        Rival(qvl_python, partial(value_of, workloads.photo)), "s", longer, PYTHON_GOAL
    ),
    "python-decode": Comparison(
        Rival(qvl_python, partial(value_of, workloads.decode)),
        "tok/s",
        lambda a, b: longer(b, a),
        PYTHON_GOAL,
    ),
    "python-request": Comparison(Rival(qvl_python, one_token, True), "ms", more_ms, "a request"),
    "python-token": Comparison(Rival(qvl_python, streamed_token, True), "ms", more_ms, "a streamed token"),
    **{
        f"ranks-{workload.__name__}": Comparison(
            Rival(qvl_ranks, partial(value_of, workload)), unit, share, "of one rank's speed; goal 85%"
        )
        for workload, unit, share in [
            (workloads.photo, "s", lambda one, two: f"{one / two:.1%}"),
            (workloads.rollout, "s", lambda one, two: f"{one / two:.1%}"),
            (workloads.decode, "tok/s", lambda one, two: f"{two / one:.1%}"),
        ]
    },
    "ranks-memory": Comparison(
        Rival(qvl_ranks, largest_process_gb), "GB", multiple, "in the largest process"
    ),
}


def print_row(name: str, pairs: list[Pair]) -> None:
    comparison = COMPARISONS[name]
    without, with_it = (median(side) for side in zip(*pairs, strict=True))
    result = comparison.result(without, with_it)
    print(
        ROW.format(name, f"{without:.4g}", f"{with_it:.4g}", comparison.unit, result, comparison.meaning),
        flush=True,
    )


def report(names: list[str], qvl: Path, checkpoint: Path, flags: Sequence[str], serials: range) -> None:
    print("\n" + ROW.format("comparison", "without", "with", "", "result", "").rstrip())
    runs = {name: run for name in names if not isinstance(run := COMPARISONS[name].run, Rival)}
    if runs:
        with tempfile.TemporaryDirectory() as folder:
            write_decoder_adapter(Path(folder), checkpoint)
            server = qvl_server(qvl, checkpoint, [*flags, "--lora-modules", f"adapter={folder}"])
            with server:
                workloads.warm_up(server, serials.start)
                for name, run in runs.items():
                    print_row(name, [run(server, serial) for serial in serials])
    for name in names:
        if isinstance(rival := COMPARISONS[name].run, Rival):
            print_row(name, rival.pairs(qvl, checkpoint, flags, serials))
