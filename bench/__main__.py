"""Times qvl and its peers, one at a time, on the same requests."""

import argparse
import random
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import groupby, product
from pathlib import Path

from bench import chart, comparisons, entrants, everywhere, results, training, workloads
from bench.comparisons import COMPARISONS
from bench.engines import BenchError, Engine
from bench.limits import BOUNDED, Limits
from bench.results import MEMORY, Result
from bench.workloads import Sample
from support import sources

SERVED = workloads.WORKLOADS | everywhere.WORKLOADS
SUITES = {"headline": [*workloads.WORKLOADS, *training.PEERS], "everywhere": list(everywhere.WORKLOADS)}
NAMES = [name for suite in SUITES.values() for name in suite]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    add = parser.add_argument
    add("--model", help=f"a hub id or a folder (default: {sources.DEFAULT_MODEL}, or its shapes)")
    add(
        "--workloads",
        nargs="*",
        choices=[*SUITES, *NAMES],
        help="default: all, unless --comparisons is given",
    )
    add("--comparisons", nargs="*", choices=COMPARISONS, help="of qvl with itself; with no names, all")
    add("--engines", nargs="+", metavar="NAME", help="as in: qvl qvl-q8 llama.cpp-q8_0 (default: all)")
    add("--repeats", type=int, default=3, help="the median of these is reported (default: 3)")
    add("--qvl-flags", type=shlex.split, default=[], help="as in --qvl-flags='--threads 1'")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="llama.cpp's source, with its programs in build/bin")
    add("--openvino", type=Path, metavar="VENV", help="an environment with requirements/openvino.txt")
    add("--vllm", type=Path, metavar="PROGRAM", help="the vllm command of a CPU build")
    add(
        "--peer",
        type=entrants.given_peer,
        action="append",
        default=[],
        metavar="NAME=URL|COMMAND",
        help="a running server of 16 bits or more, or a command that serves on 127.0.0.1:{port}; repeatable",
    )
    add("--out", type=Path, default=sources.ROOT / "build/bench", help="for results.json and chart.svg")
    add("--add", action="store_true", help="keep the results in --out that this run does not replace")
    sources.add_location_arguments(parser)
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    # Random weights repeat themselves, so drafts would flatter qvl. bench.speculation times them.
    args.qvl_flags.append("--no-speculative-decoding")

    known = entrants.find_entrants(args)
    if unknown := set(args.engines or ()) - known.keys():
        parser.error(f"with these arguments the engines are {', '.join(known)}; not {', '.join(unknown)}")
    args.engines = {name: known[name] for name in args.engines or known}
    if args.workloads is None:
        args.workloads = NAMES if args.comparisons is None else []
    chosen = {name for word in args.workloads for name in SUITES.get(word, [word])}
    args.workloads = [name for name in NAMES if name in chosen]
    return args


def run_workloads(engine: Engine, names: list[str], serials: range) -> Iterator[tuple[str, list[Sample]]]:
    def repeat(name: str) -> tuple[str, list[Sample]]:
        workload = SERVED[name]
        return name, [workload.run(engine, serial) for serial in serials[: 1 if workload.is_large else None]]

    if warm := [name for name in names if name != "start" and name not in engine.lacks]:
        with engine:
            for name in warm:
                if engine.make_room(SERVED[name].room) or name == warm[0]:
                    workloads.warm_up(engine, serials.start)
                yield repeat(name)
    if "start" in names and engine.is_ours_to_start:
        engine.make_room(SERVED["start"].room)
        workloads.start(engine, serials.start)  # puts the files in the page cache
        yield repeat("start")


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.file = args.out / "results.json"
        self.results = {(each.workload, each.engine): each for each in results.load(self.file) if args.add}
        self.has_failed = False
        # A server that outlives one run must not meet the same inputs in the next.
        first_serial = random.randrange(9000)
        self.serials = range(first_serial, first_serial + args.repeats)
        self.whole_checkpoint = cache(lambda: entrants.whole_checkpoint(args.model, args.cache))
        self.limits = None
        if set(args.workloads) & set(BOUNDED) and any(name.startswith("qvl") for name in args.engines):
            self.limits = Limits(args.qvl.with_name("speed_limits"))
            print(self.limits, flush=True)

    def keep(self, result: Result) -> None:
        """At once, so that a failure or Ctrl-C loses nothing."""
        print(f"{result.engine}: {result.workload} {result.value:.3g} {result.unit}", file=sys.stderr)
        self.results[result.workload, result.engine] = result
        results.save(self.file, list(self.results.values()))

    def fail(self, what: str) -> None:
        print(f"FAIL: {what}", flush=True)
        self.has_failed = True

    def serve(self, name: str, checkpoint: Path, names: list[str]) -> None:
        entrant = self.args.engines[name]
        engine = entrant.make(checkpoint)
        for workload, samples in run_workloads(engine, names, self.serials):
            values, tokens, limit = [sample.value for sample in samples], samples[0].prompt_tokens, None
            if self.limits and name.startswith("qvl"):
                limit = self.limits.best_value(workload, checkpoint, entrant.bits, tokens)
            self.keep(Result(workload, name, entrant.bits, SERVED[workload].unit, values, tokens, limit))
        if "page" in names and engine.peak_bytes:
            self.keep(Result(MEMORY, name, entrant.bits, "GB", [engine.peak_bytes / 1e9]))

    def train(self, name: str, method: str) -> None:
        flags, bits = entrants.qvl_flags(name, self.args), self.args.engines[name].bits
        timing = training.measure(method, name, self.args.qvl, self.whole_checkpoint(), flags, self.serials)
        trainer = training.PEERS[method] if name == training.PEER_ENGINE else name
        seconds = [step.value for step in timing.steps]
        self.keep(Result(method, trainer, bits, "s", seconds, timing.steps[0].prompt_tokens))
        self.keep(Result(f"{method} memory", trainer, bits, "GB", [timing.peak_bytes / 1e9]))

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """One engine's failure does not stop the others."""
        try:
            yield
        except (BenchError, OSError) as error:
            self.fail(f"{name}: {error}")

    def run(self) -> None:
        args = self.args
        served = [name for name in args.workloads if name in SERVED]
        for published, names in groupby(served, lambda name: SERVED[name].shallow):
            checkpoint = (
                entrants.shallow_checkpoint(published, args.cache) if published else self.whole_checkpoint()
            )
            print(checkpoint, flush=True)
            chosen = list(names)
            for name in args.engines:
                with self.attempt(name):
                    self.serve(name, checkpoint, chosen)
        for method, name in product(args.workloads, args.engines):
            if method in training.PEERS and name in [*entrants.QUANTS, "qvl-python", training.PEER_ENGINE]:
                with self.attempt(name):
                    self.train(name, method)
        self.report()
        if args.comparisons is not None:
            with self.attempt("qvl"):
                chosen = args.comparisons or list(COMPARISONS)
                comparisons.report(chosen, args.qvl, self.whole_checkpoint(), args.qvl_flags, self.serials)

    def report(self) -> None:
        order = [*NAMES, MEMORY, *(f"{method} memory" for method in training.PEERS)]
        if not (kept := sorted(self.results.values(), key=lambda each: order.index(each.workload))):
            return
        print("", *results.table(kept), sep="\n")
        for name in results.unequal_prompts(kept):
            self.fail(f"the prompts of {name} differ in length, so these times do not compare")
        drawn = [each for each in kept if each.workload in [*workloads.WORKLOADS, MEMORY]]
        (self.args.out / "chart.svg").write_text(chart.draw(drawn))


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines are stopped too
    args.out.mkdir(parents=True, exist_ok=True)
    try:
        bench = Bench(args)
        bench.run()
    except sources.UnavailableError as error:
        sys.exit(str(error))
    return int(bench.has_failed)


if __name__ == "__main__":
    sys.exit(main())
