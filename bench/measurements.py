"""The lines of JSON that benchmark programs print, and the statistics taken from them."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Series:
    """One contender's seconds per call in each round of one case."""

    case: str
    contender: str
    settings: str
    seconds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass(frozen=True)
class Spread:
    """A median between its quartiles."""

    low: float
    median: float
    high: float


@dataclass(frozen=True)
class Measurements:
    """What one run of a benchmark program found."""

    setup: dict[str, str]
    series: list[Series]

    @property
    def cases(self) -> list[str]:
        return list(dict.fromkeys(series.case for series in self.series))

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(series.contender for series in self.series))

    def best(self, case: str, contender: str) -> Series:
        """The contender's series with the settings that were fastest in this case."""
        tried = [s for s in self.series if (s.case, s.contender) == (case, contender)]
        return min(tried, key=lambda series: series.median)

    def ratio(self, case: str, numerator: str, denominator: str) -> Spread:
        """Divides two contenders' times round by round, which cancels the machine's drift."""
        above, below = self.best(case, numerator), self.best(case, denominator)
        return _spread([a / b for a, b in zip(above.seconds, below.seconds, strict=True)])


def parse(lines: Iterable[str]) -> Measurements:
    """Reads records that are either `{"setup": {NAME: VALUE}}` or the fields of a `Series`."""
    setup: dict[str, str] = {}
    series = []
    # A peer's compiler may write lines of its own.
    for line in (line for line in lines if line.startswith("{")):
        record = json.loads(line)
        if "setup" in record:
            setup.update(record["setup"])
        else:
            series.append(Series(**record))
    return Measurements(setup, series)


def _spread(values: Sequence[float]) -> Spread:
    if len(values) == 1:
        return Spread(values[0], values[0], values[0])
    return Spread(*statistics.quantiles(values, n=4, method="inclusive"))
