"""What users' loss functions return."""

from typing import SupportsInt

import torch

from isograd import _C

#: As C++'s `Loss`: the loss, alone or with the number of items that it covers.
Loss = torch.Tensor | tuple[torch.Tensor, int | torch.Tensor | None]


def value_and_count(loss: object) -> tuple[torch.Tensor, int | None]:
    match loss:
        case torch.Tensor():
            return loss, None
        case (torch.Tensor() as value, None):
            return value, None
        case (torch.Tensor() as value, SupportsInt() as count) if int(count) == count:
            return value, int(count)
    raise _C.UsageError(f"A loss must be a tensor, or that and a whole count, not {loss!r}.")
