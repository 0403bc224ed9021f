"""Describes a package's public interface as lines of text, and finds what breaks an earlier one.

    python signatures.py > SNAPSHOT    # describes the isograd that is installed

A line is a kind, a name and perhaps details, such as `function isograd.load(path, model=None)`.
What a class only inherits from another package is left out, since it varies with that package.
"""

import ast
import dataclasses
import enum
import functools
import inspect
import re

_SPECIAL_METHODS = {f"__{name}__" for name in ("init", "bool", "len", "iter", "enter", "exit")}
_ABSENT = object()


def describe(package):
    return [_line(package, path) for path in _public_paths(package, package.__name__)]


def breaks(package, snapshot):
    """A sentence for each line of `snapshot` whose users the package would now break."""
    problems = []
    for old in snapshot:
        kind, path, details = _fields(old)
        value = _find(package, path)
        if value is _ABSENT:
            problems.append(f"{path} is gone.")
            continue
        new = _line(package, path)
        new_kind, _, new_details = _fields(new)
        if new_kind != kind:
            fits = (kind, new_kind) in {("property", "settable"), ("field", "settable")}
        elif kind == "class":
            ancestors = {_class_name(package, each) for each in value.__mro__}
            fits = ancestors.issuperset(re.findall(r"[\w.]+", details))
        else:
            fits = not details or _accepts_all_calls(_parse(details), _parse(new_details))
        if not fits:
            problems.append(f"`{old}` has become `{new}`.")
    return problems


def _fields(line):
    return re.fullmatch(r"(\w+) ([\w.]+)(.*)", line).groups()


def _is_own(package, cls):
    return cls.__module__.partition(".")[0] == package.__name__.partition(".")[0]


def _exports(module):
    return [*module.__all__, *["__version__"] * hasattr(module, "__version__")]


def _public_paths(module, prefix):
    for name in sorted(_exports(module)):
        path, value = f"{prefix}.{name}", getattr(module, name)
        yield path
        if inspect.ismodule(value):
            yield from _public_paths(value, path)
        elif inspect.isclass(value):
            yield from (f"{path}.{member}" for member in _own_members(module, value))


def _own_members(package, cls):
    if issubclass(cls, enum.Enum):
        return sorted(cls.__members__)
    names = {name for each in cls.__mro__ if _is_own(package, each) for name in vars(each)}
    names |= _dataclass_fields(cls).keys()
    return sorted(name for name in names if not name.startswith("_") or name in _SPECIAL_METHODS)


def _dataclass_fields(cls):
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {field.name: field for field in fields}


def _find(package, path):
    """A method may have moved to a base class, but a module must still export the name."""
    value = package
    for name in path.split(".")[1:]:
        if inspect.ismodule(value):
            value = getattr(value, name, _ABSENT) if name in _exports(value) else _ABSENT
        elif inspect.isclass(value):
            members = value.__members__ if issubclass(value, enum.Enum) else {}
            known = {**members, **_dataclass_fields(value)}
            value = known.get(name, inspect.getattr_static(value, name, _ABSENT))
        else:
            return _ABSENT
    return value


def _line(package, path):
    value = _find(package, path)
    if inspect.ismodule(value):
        return f"module {path}"
    if inspect.isclass(value):
        return f"class {path}({', '.join(_bases(package, value))})"
    if isinstance(value, property):
        return f"{'settable' if value.fset else 'property'} {path}"
    if isinstance(value, dataclasses.Field):
        return f"field {path}"
    if isinstance(value, classmethod | staticmethod):
        return f"{type(value).__name__} {path}{_signature(value.__func__)}"
    return f"function {path}{_signature(value)}" if callable(value) else f"value {path}"


def _bases(package, cls):
    """The public ancestors in the package, and those from elsewhere that they derive from."""
    own = [each for each in cls.__mro__ if _is_own(package, each)]
    direct = {base for each in own for base in each.__bases__}
    names = (_class_name(package, each) for each in cls.__mro__ if each in direct)
    return [name for name in names if name not in (None, "object", "typing.Generic")]


def _class_name(package, cls):
    if _is_own(package, cls):
        return _public_classes(package).get(cls)
    # torch moves classes between its modules.
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}".removeprefix("builtins.")


@functools.cache
def _public_classes(package):
    values = ((_find(package, path), path) for path in _public_paths(package, package.__name__))
    return {value: path for value, path in values if inspect.isclass(value)}


class _Name(str):
    __repr__ = str.__str__


def _signature(function):
    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and callable(default):
            default = _Name(default.__name__)
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(parameter) for parameter in parameters]))


@dataclasses.dataclass
class _Parameters:
    positional: list[str]
    by_keyword: set[str]
    # As source text. A parameter that is required has none.
    defaults: dict[str, str]
    has_args: bool
    has_kwargs: bool

    @property
    def names(self):
        return {*self.positional, *self.by_keyword}


def _parse(signature):
    node = ast.parse(f"def function{signature}: ...").body[0].args
    positional = [each.arg for each in node.posonlyargs + node.args]
    keyword_only = [each.arg for each in node.kwonlyargs]
    defaults = dict(zip(reversed(positional), reversed(node.defaults), strict=False))
    defaults |= zip(keyword_only, node.kw_defaults, strict=True)
    return _Parameters(
        positional,
        by_keyword={*positional[len(node.posonlyargs) :], *keyword_only},
        defaults={name: ast.unparse(value) for name, value in defaults.items() if value},
        has_args=node.vararg is not None,
        has_kwargs=node.kwarg is not None,
    )


def _accepts_all_calls(old, new):
    return (
        new.positional[: len(old.positional)] == old.positional
        and new.by_keyword >= old.by_keyword
        and new.defaults.items() >= old.defaults.items()
        and new.names - old.names <= new.defaults.keys()
        and (not old.has_args or (new.has_args and new.positional == old.positional))
        and new.has_kwargs >= old.has_kwargs
    )


if __name__ == "__main__":
    import isograd

    print(*describe(isograd), sep="\n")
