"""Uses every command, flag and setting of release 0.1. FOLDER must be empty, and an absolute path.

python commands.py FOLDER    # with isograd and release_program on PATH
"""

import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path


def isograd(*words, status=0, **settings):
    """Returns the output and the errors together."""
    done = subprocess.run(
        ["isograd", *words],
        env={**os.environ, **settings},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=240,
        check=False,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def ranks_in(trace):
    events = json.loads(trace.read_text())["traceEvents"]
    return {event["pid"] for event in events if event["name"] == "backward"}


def check_run(folder):
    names = "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE"
    said = isograd("run", "--ranks", "2", "sh", "-c", f"echo {names}")
    assert "0 0 2 2" in said and "1 1 2 2" in said, said
    isograd("run", "-n", "2", "--grace", "0.1", "sh", "-c", "[ $RANK = 0 ] || exit 7", status=7)

    trace = folder / "flag.json"
    said = isograd("run", "-n", "3", "--trace", trace, "release_program", folder)
    assert said.count("passed over shm") == 3, said
    assert ranks_in(trace) == {0, 1, 2}


def check_settings(folder):
    folder.mkdir()
    trace = folder / "setting.json"
    settings = {
        "ISOGRAD_TIMEOUT": "120.5",
        "ISOGRAD_PEER_TIMEOUT": "90",
        "ISOGRAD_EXACT": "1",
        "ISOGRAD_TRANSPORT": "gloo",
        "ISOGRAD_CHUNK_BYTES": "64",
        "ISOGRAD_SECRET": "a secret of this test alone",
        "ISOGRAD_TRACE": str(trace),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    said = isograd("run", "-n", "3", "release_program", folder, **settings)
    assert said.count("passed over gloo") == 3, said
    assert ranks_in(trace) == {0, 1, 2}

    # The refusal of a bad value shows that the setting is read.
    for name in ("TIMEOUT", "PEER_TIMEOUT", "EXACT", "CHUNK_BYTES"):
        assert f"ISOGRAD_{name}" in isograd("doctor", status=1, **{f"ISOGRAD_{name}": "wrong"})


def check_export(folder):
    isograd("export", folder / "counting", folder / "model.safetensors")
    contents = (folder / "model.safetensors").read_bytes()
    (length,) = struct.unpack_from("<Q", contents)
    weight = json.loads(contents[8 : 8 + length])["weight"]
    assert (weight["dtype"], weight["shape"]) == ("F32", [2, 3])
    values = struct.unpack_from("<6f", contents, 8 + length + weight["data_offsets"][0])
    assert values == (0, 1, 2, 3, 4, 5)


def main(folder):
    assert re.search(r"\d+\.\d+\.\d+", isograd("--version"))
    assert "correct" in isograd("run", "-n", "2", "isograd", "doctor")
    check_run(folder)
    check_export(folder)
    check_settings(folder / "settings")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
