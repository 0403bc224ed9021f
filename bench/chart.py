"""Draws the README's chart, as SVG."""

import statistics
from collections.abc import Mapping
from html import escape

from measurements import Measurements

#: Each bar's label, suite and contender, under its heading.
_GROUPS = {
    "Data parallel in C++": (
        ("isograd", "step", "isograd"),
        ("c10d::Reducer", "step", "c10d::Reducer"),
    ),
    "Data parallel in Python": (
        ("isograd", "python-step", "isograd"),
        ("torch DDP", "python-step", "torch DDP"),
    ),
    "Sharded optimizer and gradients": (
        ("isograd", "python-sharded-step", "level 2"),
        ("ZeroRedundancyOptimizer", "python-sharded-step", "ZeRO"),
        ("FairScale", "python-sharded-step", "FairScale"),
        ("DeepSpeed", "deepspeed-step", "DeepSpeed"),
    ),
    "Sharded weights too": (
        ("isograd", "python-sharded-step", "level 3"),
        ("FSDP2", "python-sharded-step", "FSDP2"),
    ),
}
_TITLE = "A step on two CPU ranks ÷ the same step with no communication"
_WIDTH, _LEFT, _LONGEST, _ROW = 720, 200, 460, 20


def chart(results: Mapping[str, Measurements]) -> str:
    """Geometric means over the workloads, of those suites that are in `results` by name."""

    def cost(suite: str, contender: str) -> float:
        found = results[suite]
        medians = (found.ratio(case, contender, "alone").median for case in found.cases)
        return statistics.geometric_mean(medians)

    groups = {
        heading: [(label, cost(suite, name)) for label, suite, name in bars if suite in results]
        for heading, bars in _GROUPS.items()
    }
    unit = _LONGEST / max((value for bars in groups.values() for _, value in bars), default=1)
    shapes = [_text(12, 22, _TITLE, 'font-size="15" font-weight="bold"')]
    top = 34
    for heading, bars in ((heading, bars) for heading, bars in groups.items() if bars):
        top += _ROW + 6
        shapes.append(_text(12, top - 6, heading, 'font-weight="bold"'))
        for label, value in bars:
            fill = "#1f6feb" if label == "isograd" else "#9aa4ae"
            length = round(value * unit)
            shapes += [
                _text(_LEFT - 8, top + 13, label, 'text-anchor="end"'),
                f'<rect x="{_LEFT}" y="{top}" width="{length}" height="17" fill="{fill}"/>',
                _text(_LEFT + max(value, 1) * unit + 6, top + 13, f"{value:.2f}"),
            ]
            top += _ROW
    one = _LEFT + unit
    shapes += [
        f'<path d="M{one:.0f} 56V{top + 4}" stroke="#000" stroke-dasharray="3"/>',
        _text(one, top + 18, "no communication", 'text-anchor="middle"'),
    ]
    size = f'width="{_WIDTH}" height="{top + 28}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'
