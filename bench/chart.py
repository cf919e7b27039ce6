"""Draws results as an SVG: a panel for each workload, with qvl and the best peer of each precision class."""

from collections.abc import Iterator, Sequence
from html import escape

from bench.results import Result, best_peer, by_workload

PANEL_WIDTH, COLUMNS = 440, 2
LABEL_WIDTH, BAR_WIDTH = 125, 205
LINE, GAP = 18, 8
QVL_COLOUR, PEER_COLOUR = "#1f6feb", "#afb8c1"
PANEL_HEIGHT = 2 * LINE + 3 * (2 * LINE + GAP)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 13:.0f}" {style}>{escape(words)}</text>'


def pairs_of(group: Sequence[Result]) -> list[tuple[Result, Result]]:
    """The first of qvl's front ends stands for its class."""
    ours = {result.bits: result for result in reversed(group) if result.is_qvl}
    return [
        (ours[bits], peer) for bits in sorted(ours, reverse=True) if (peer := best_peer(ours[bits], group))
    ]


def panel(pairs: Sequence[tuple[Result, Result]], x: int, y: int) -> Iterator[str]:
    first, longest = pairs[0][0], max(result.value for pair in pairs for result in pair)
    better = "longer" if first.unit == "tok/s" else "shorter"
    yield text(x, y, f"{first.workload}, {first.unit} ({better} is better)", 'font-weight="bold"')
    for ours, peer in pairs:
        y += GAP
        gain = f" ({ours.times_better_than(peer.value):.1f}x)"
        for result, colour, note in [(ours, QVL_COLOUR, gain), (peer, PEER_COLOUR, "")]:
            y += LINE
            left, width = x + LABEL_WIDTH, BAR_WIDTH * result.value / longest
            yield text(x, y, result.engine)
            yield f'<rect x="{left}" y="{y + 2}" width="{width:.0f}" height="{LINE - 3}" fill="{colour}"/>'
            yield text(left + width + 6, y, f"{result.value:.3g}{note}")


def draw(results: Sequence[Result]) -> str:
    panels = [pairs for group in by_workload(results).values() if (pairs := pairs_of(group))]
    width, height = COLUMNS * PANEL_WIDTH, -(-len(panels) // COLUMNS) * PANEL_HEIGHT + LINE
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="13" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for index, pairs in enumerate(panels):
        row, column = divmod(index, COLUMNS)
        lines += panel(pairs, LINE + column * PANEL_WIDTH, LINE + row * PANEL_HEIGHT)
    return "\n".join([*lines, "</svg>\n"])
