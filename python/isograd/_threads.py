"""Tells the deadlock detection whether another Python thread could still make a missing call."""

import threading

#: The modules whose threads never run the program's code.
_LIBRARY_THREADS = {"multiprocessing.queues", "torch.utils.data._utils.pin_memory", "tqdm._monitor"}


def has_other_threads() -> bool:
    return sum(map(_runs_the_program, threading.enumerate())) > 1


def _runs_the_program(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    is_native = isinstance(thread, threading._DummyThread)
    return not is_native and getattr(code, "__module__", None) not in _LIBRARY_THREADS
