"""Turns a suite's measurements into Markdown."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from measurements import Measurements, Series, Spread
from suites import (
    GPU_MEMORY_PAIRS,
    MALLOC_SETTINGS,
    MEMORY_LAYOUTS,
    MEMORY_LEVELS,
    MEMORY_RANKS,
    MEMORY_SCALES,
    MEMORY_SLACK,
    PRETRAINED,
    SAVES,
    Ratio,
    Suite,
    Target,
)


def report(suite: Suite, results: Measurements) -> str:
    """A section with tables of times, of ratios and of the targets whose cases were all run."""
    setup = "; ".join(f"{name}: {value}" for name, value in results.setup.items())
    rounds = len(results.series[0].seconds)
    parts = [
        f"## {suite.title}",
        f"{setup}.",
        f"Medians over {rounds} rounds, with the fastest settings where several were tried:"
        if rounds > 1
        else "From one round:",
        _times(suite, results),
        "Ratios, as the median and quartiles over the rounds:",
        _ratios(suite, results),
    ]
    if targets := [t for t in suite.targets if set(t.cases) <= set(results.cases)]:
        verdicts = [_verdict(target, suite, results) for target in targets]
        parts.append(_table(["Ratio", "Where", "Target", "Measured", "Verdict"], verdicts))
    return "\n\n".join(parts)


def memory_report(bytes_with: Callable[[str], float]) -> str:
    """A section on what `bytes_with(sharder)` measures."""
    rows = []
    for level, (sharder, peer, peers_sharder, ideal) in enumerate(MEMORY_LEVELS, 1):
        own, theirs = bytes_with(sharder), bytes_with(peers_sharder)
        verdict = "met" if own <= MEMORY_SLACK * ideal else "**missed**"
        figures = [f"{ideal:.2f}", f"{own:.2f}", f"{own / ideal:.2f}"]
        rows.append([str(level), *figures, verdict, f"{theirs:.2f} with {peer}"])
    headings = ["Level", "Ideal", "isograd", "÷ ideal", f"At most {MEMORY_SLACK}", "Peer"]
    title = f"Peak bytes per parameter and rank, on {MEMORY_RANKS} ranks:"
    return f"## Memory\n\n{title}\n\n{_table(headings, rows)}"


def memory_layouts_report(bytes_with: Callable[[str], float]) -> str:
    """A section on what `bytes_with(layout)` measures."""
    rows = []
    for layout, (label, formula, ideal) in MEMORY_LAYOUTS.items():
        own = bytes_with(layout)
        verdict = "met" if abs(own / ideal - 1) <= MEMORY_SLACK - 1 else "**missed**"
        rows.append([label, formula, f"{ideal:.2f}", f"{own:.2f}", f"{own / ideal:.2f}", verdict])
    headings = [
        "Layout",
        "Formula",
        "Ideal",
        "isograd",
        "÷ ideal",
        f"Within {MEMORY_SLACK - 1:.0%}",
    ]
    title = f"Peak bytes per parameter and rank, on {MEMORY_RANKS} ranks:"
    return f"## Memory of each layout\n\n{title}\n\n{_table(headings, rows)}"


def memory_scale_report(bytes_with: Callable[[str, int, int], float]) -> str:
    """A section on what `bytes_with(sharder, depth, width)` measures."""
    rows = [
        [sharder, *(f"{bytes_with(sharder, *shape):.2f}" for shape in MEMORY_SCALES.values())]
        for sharder in ("unsharded", "level_2", "level_3")
    ]
    title = f"Peak bytes per parameter and rank, on {MEMORY_RANKS} ranks:"
    table = _table(["Step", *MEMORY_SCALES], rows)
    return f"## Memory at ten times the size\n\n{title}\n\n{table}"


def pretrained_memory_report(peaks_with: Callable[..., Sequence[float]]) -> str:
    """A section on `peaks_with(loader, malloc)`: bytes in loading and training, and the ideal."""
    rows = []
    for settings, malloc in MALLOC_SETTINGS.items():
        (loading, training, ideal), theirs = (peaks_with(x, malloc) for x in ("isograd", "FSDP2"))
        for phase, own, peer, bound in (
            ("Loading", loading, theirs[0], MEMORY_SLACK * ideal),
            ("Training", training, theirs[1], theirs[1]),
        ):
            figures = [f"{each / 2**20:.0f}" for each in (own, peer, bound)]
            rows.append([settings, phase, *figures, "met" if own <= bound else "**missed**"])
    title = f"Peak MiB of a rank with {PRETRAINED}, on {MEMORY_RANKS} ranks:"
    table = _table(["malloc", "Phase", "isograd", "FSDP2", "Target", "Verdict"], rows)
    return f"## Memory of a pretrained model\n\n{title}\n\n{table}"


def save_memory_report(bytes_with: Callable[[list[str]], Sequence[float]]) -> str:
    """A section on `bytes_with(case)`: the extra memory of background saves, and a rank's share."""
    rows = []
    for case, label in SAVES.items():
        extra, share = bytes_with(case.split())
        rows.append([label, f"{share / 2**20:.1f}", f"{extra / 2**20:.1f}", f"{extra / share:.2f}"])
    title = f"MiB of a rank, on {MEMORY_RANKS} ranks. The target is one copy of the share:"
    table = _table(["Checkpoint", "Share", "Extra memory", "÷ share"], rows)
    return f"## Memory of background saves\n\n{title}\n\n{table}"


def gpu_memory_report(bytes_with: Callable[[str, str], float]) -> str:
    """A section on what `bytes_with(sharder, workload)` measures."""
    rows = []
    for workload in ("gpt", "wide"):
        for sharder, peer in GPU_MEMORY_PAIRS.items():
            own, theirs = (bytes_with(each, workload) / 2**20 for each in (sharder, peer))
            verdict = "met" if own <= theirs else "**missed**"
            rows.append([workload, sharder, f"{own:.0f}", f"{theirs:.0f} with {peer}", verdict])
    table = _table(["Workload", "Step", "isograd", "Peer", "No larger"], rows)
    return f"## Memory on GPUs\n\nPeak reserved MiB of a rank:\n\n{table}"


def _times(suite: Suite, results: Measurements) -> str:
    rows = [
        [suite.cases[case], *(_time(results.best(case, name)) for name in results.contenders)]
        for case in results.cases
    ]
    return _table([suite.case_heading, *results.contenders], rows)


def _ratios(suite: Suite, results: Measurements) -> str:
    columns = [_spreads(ratio, results.cases, results) for ratio in suite.ratios]
    rows = [
        [suite.cases[case], *(f"{s.median:.2f} ({s.low:.2f}–{s.high:.2f})" for s in spreads)]
        for case, spreads in zip(results.cases, zip(*columns, strict=True), strict=True)
    ]
    means = [statistics.geometric_mean(s.median for s in column) for column in columns]
    if not suite.on_two_hosts:  # Its cases mix times and bytes.
        rows.append(["geometric mean", *(f"{mean:.2f}" for mean in means)])
    return _table([suite.case_heading, *map(str, suite.ratios)], rows)


def _verdict(target: Target, suite: Suite, results: Measurements) -> list[str]:
    medians = [spread.median for spread in _spreads(target.ratio, target.cases, results)]
    is_floor = target.relation == "at least"
    worst = min(medians) if is_floor else max(medians)
    measured = worst if target.each else statistics.geometric_mean(medians)
    met = measured >= target.bound if is_floor else measured <= target.bound

    where = suite.cases[target.cases[0]]
    if len(target.cases) > 1:
        summary = "worst" if target.each else "geometric mean"
        where = f"{summary}, {where} to {suite.cases[target.cases[-1]]}"
    bound = f"{target.relation} {target.bound:g}"
    return [str(target.ratio), where, bound, f"{measured:.2f}", "met" if met else "**missed**"]


def _spreads(ratio: Ratio, cases: Iterable[str], results: Measurements) -> list[Spread]:
    return [results.ratio(case, ratio.numerator, ratio.denominator) for case in cases]


def _time(series: Series) -> str:
    seconds = series.median
    time = f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
    if series.case.endswith(" bytes"):
        time = f"{seconds / 1e6:.2f} MB"
    return time if series.settings == "default" else f"{time} ({series.settings})"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(str.ljust, cells, widths))} |"

    return "\n".join(map(line, [headings, ["-" * width for width in widths], *rows]))
