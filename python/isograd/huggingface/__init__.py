"""Loads, trains and saves the models of Hugging Face's transformers."""

from typing import TYPE_CHECKING

from isograd.huggingface._load import from_pretrained
from isograd.huggingface._save import save_pretrained

if TYPE_CHECKING:
    from isograd.huggingface._trainer import Trainer
else:

    def __getattr__(name: str) -> type:
        """Imports the Trainer at its first use, because it needs Accelerate."""
        if name != "Trainer":
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        from isograd.huggingface._trainer import Trainer

        return Trainer


__all__ = ["Trainer", "from_pretrained", "save_pretrained"]
