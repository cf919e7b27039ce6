"""What has been measured, and its tables."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

MEMORY = "peak memory"


@dataclass(frozen=True)
class Result:
    workload: str
    engine: str
    bits: int  # its precision class: 16 stands for 16 and 32 bits
    unit: str
    values: list[float]
    prompt_tokens: int = 0
    limit: float | None = None  # the best value that the machine allows qvl

    @property
    def is_qvl(self) -> bool:
        return self.engine.startswith("qvl")

    @property
    def value(self) -> float:
        return median(self.values)

    def times_better_than(self, other: float) -> float:
        return self.value / other if self.unit == "tok/s" else other / self.value


def best_peer(result: Result, results: Sequence[Result]) -> Result | None:
    """Of those with at least as many bits."""
    peers = [
        other
        for other in results
        if other.workload == result.workload and not other.is_qvl and other.bits >= result.bits
    ]
    return min(peers, key=lambda peer: result.times_better_than(peer.value), default=None)


def by_workload(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: (-result.bits, not result.is_qvl, result.engine)):
        groups.setdefault(result.workload, []).append(result)
    return {result.workload: groups[result.workload] for result in results}


def unequal_prompts(results: Sequence[Result]) -> list[str]:
    """The workloads whose times do not compare. Tokenizers differ by a few tokens in 10 MB."""
    lengths = {name: [each.prompt_tokens for each in group] for name, group in by_workload(results).items()}
    return [name for name, each in lengths.items() if max(each) > 1.0005 * min(each)]


def table(results: Sequence[Result]) -> Iterator[str]:
    row = "{:<14} {:<18} {:>8} {:>8} {:<6} {:<15} {:>8}  {}"
    yield row.format(
        "workload", "engine", "tokens", "median", "", "range", "of limit", "against the best peer"
    )
    for group in by_workload(results).values():
        for each in group:
            peer = best_peer(each, group) if each.is_qvl else None
            yield row.format(
                each.workload,
                each.engine,
                each.prompt_tokens or "",
                f"{each.value:.3g}",
                each.unit,
                f"{min(each.values):.3g} to {max(each.values):.3g}" if len(each.values) > 1 else "",
                f"{each.times_better_than(each.limit):.0%}" if each.limit else "",
                f"{each.times_better_than(peer.value):.2f}x {peer.engine}" if peer else "",
            ).rstrip()


def load(path: Path) -> list[Result]:
    return [Result(**fields) for fields in json.loads(path.read_text())] if path.exists() else []


def save(path: Path, results: Sequence[Result]) -> None:
    path.write_text(json.dumps([asdict(result) for result in results], indent=1))
