"""Reads what `isograd doctor` prints."""

import re

DOCTOR = ["isograd", "doctor"]


def rows_of(output: str) -> list[list[str]]:
    """The table's rows, without any labels of a launcher."""
    rows = re.findall(r"^(?:\[[^]]*\] )?(\d+  .*)$", output, re.MULTILINE)
    return [re.split(" {2,}", row) for row in rows]


def assert_healthy(output: str, hosts: list[str]) -> None:
    """`hosts` gives each rank's."""
    rows = rows_of(output)
    expected = [[str(rank), host] for rank, host in enumerate(hosts)]
    assert [row[:2] for row in rows] == expected, output
    for _, _, address, transport, *_ in rows:
        if len(set(hosts)) == 1:
            assert (address, transport) == ("127.0.0.1", "shm"), output
        else:
            assert address.startswith("10.0.0."), output
            assert "gloo" in transport, output
    verdicts = re.findall(r"all-reduce of +(.+): correct, [\d.]+ ms", output)
    assert verdicts == ["1 KiB", "16 MiB"], output
