"""Overlap on shared memory, which isograd chooses only on a host with a spare core for each rank.

The ranks force the choice through the extension's private options. Their trace then shows whether
anything really was sent while the model computed.
"""

import contextlib
import json
import threading
import time

from combinations.models import Probe
from isograd import _C

EARLY_BUCKET = "bucket sent during backward"
EARLY_PIPELINE_BUCKET = "bucket sent during a pipeline's backward"
PREFETCH = "parameters prefetched during forward"
EVIDENCE = {EARLY_BUCKET, EARLY_PIPELINE_BUCKET, PREFETCH}


def force(overlap):
    """Applies to every wrapper and pipeline that this process makes from now on."""

    def forcing(make_options):
        def make(*arguments):
            options = make_options(*arguments)
            options.overlap = overlap
            return options

        return make

    _C.ReducerOptions = forcing(_C.ReducerOptions)
    _C.PipelineOptions = forcing(_C.PipelineOptions)


class Intervals:
    """When a rank's model was computing, as pairs of times in nanoseconds."""

    def __init__(self):
        self.thread = threading.get_native_id()
        self.forwards, self.backwards = [], []

    @contextlib.contextmanager
    def forward(self):
        start = time.time_ns()
        yield
        self.forwards.append((start, time.time_ns()))

    @contextlib.contextmanager
    def backward(self):
        """Ends at the last block that backward passes, before any work that follows the pass."""
        start = time.time_ns()
        yield
        self.backwards.append((start, Probe.last_backward_ns))


def evidence_in(trace_file, phase, intervals_by_rank):
    """Those of `EVIDENCE` that the trace shows on any rank."""
    trace = json.loads(trace_file.read_text())
    assert trace["otherData"]["ranks"] >= phase.size, "A rank has not finished its trace."
    origin = trace["otherData"]["origin"] * 1000
    spans = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    forwards = {each.thread: each.forwards for each in intervals_by_rank}
    backwards = {each.thread: each.backwards for each in intervals_by_rank}

    def starting_in(intervals, category):
        return [
            span
            for span in spans
            for start, end in intervals.get(span["tid"], ())
            if span["cat"] == category and start - origin < span["ts"] * 1000 < end - origin
        ]

    def call_of(span):
        return span["pid"], span["name"], span.get("args", {}).get("number")

    found = set()
    # From level 2, buckets leave during backward with or without overlap, to save memory.
    if phase.level < 2 and starting_in(backwards, "bucket"):
        found.add(EARLY_PIPELINE_BUCKET if phase.pipeline else EARLY_BUCKET)
    # An asynchronous call has a span where it starts, and another on the thread that runs it.
    in_background = {call_of(span) for span in spans if span["tid"] not in forwards}
    if phase.level == 3 and in_background & set(map(call_of, starting_in(forwards, "call"))):
        found.add(PREFETCH)
    return found
