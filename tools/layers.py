"""Checks that includes follow the layers of docs/architecture.md."""

from collections.abc import Iterator
from pathlib import Path

from tools.includes import closure, includes_of, locate

# A folder of src/ includes only from itself and from the rows above it.
_ROWS = (
    ("base",),
    ("compat",),
    ("device",),
    ("trace",),
    ("job",),
    ("comm",),
    ("gradients",),
    ("sharding", "tensor_parallel"),
    ("data_parallel", "pipeline", "rpc"),
    ("dist_autograd", "checkpoint", "verify"),
    ("elastic",),
    ("cli",),
)
_ROW_OF = {layer: index for index, row in enumerate(_ROWS) for layer in row}
_PUBLIC_HEADERS_ONLY = ("include", "examples", "bench")
_TORCH = ("torch/", "ATen/", "c10/", "caffe2/")


def violations(file: Path, root: Path) -> Iterator[str]:
    """A message for each include of `file` that breaks the rules of the checkout at `root`."""
    name = file.relative_to(root)
    layer = _layer_of(file, root)
    if layer is not None and layer not in _ROW_OF:
        yield f"{name}: src/{layer} is not a layer. Add it to the table in tools/layers.py."
        return
    folders = [root / "src", root / "include"]
    for line, included in includes_of(file):
        header = locate(included, file, folders)
        other = _layer_of(header, root) if header else None
        if other and name.parts[0] in _PUBLIC_HEADERS_ONLY:
            yield f"{name}:{line}: {name.parts[0]}/ may not include the private {included}"
        elif layer and other and other != layer and _ROW_OF.get(other, 0) >= _ROW_OF[layer]:
            yield f"{name}:{line}: {layer} may not include {included}: {other} is not above it"
        elif layer == "base" and _brings_torch(included, header, folders):
            yield f"{name}:{line}: base may not use Torch, which {included} brings in"


def _layer_of(file: Path, root: Path) -> str | None:
    src = root / "src"
    return file.relative_to(src).parts[0] if file.is_relative_to(src) else None


def _brings_torch(included: str, header: Path | None, folders: list[Path]) -> bool:
    reached = closure([header], folders) if header else set()
    names = [included, *(name for file in reached for _, name in includes_of(file))]
    return any(name.startswith(_TORCH) for name in names)
