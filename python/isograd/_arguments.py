"""Names an argument of a wrong type, which the extension's own errors would not."""

from numbers import Integral

#: Also NumPy's integers. `int` comes first because it is much quicker to test.
INTEGER = (int, Integral)


def check_type(name: str, value: object, kinds: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(value, kinds):
        raise wrong_type(name, value, wanted)


def wrong_type(name: str, value: object, wanted: str) -> TypeError:
    return TypeError(f"{name} must be {wanted}, but has the type {type(value).__name__}.")


def check_context_id(context_id: object) -> None:
    check_type("context_id", context_id, INTEGER, "the int that `with context()` gives")
