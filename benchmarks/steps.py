"""One step of inference or training on a model of the zoo, and its check against eager."""

import torch
from torch import Tensor, nn

from benchmarks import measure, zoo

# Loose enough for TF32 convolutions, and for ReLU gradients that flip on a last-bit difference.
_TOLERANCE = 1e-2


@torch.no_grad()
def inference(model: nn.Module, example: zoo.Example) -> list[Tensor]:
    return [model(**example.inputs).logits]


def training(model: nn.Module, example: zoo.Example) -> list[Tensor]:
    loss = model(**example.inputs, labels=example.labels).loss
    return [loss, *torch.autograd.grad(loss, list(example.model.parameters()))]


STEPS = {"inference": inference, "training": training}


def check(side: str, got: list[Tensor], want: list[Tensor]) -> None:
    measure.check_close(side, _join_gradients(got), _join_gradients(want), _TOLERANCE)


def _join_gradients(outputs: list[Tensor]) -> list[Tensor]:
    """Gradients are compared as one vector, since some are zero but for rounding noise."""
    first, *gradients = outputs
    return [first, torch.cat([each.flatten() for each in gradients])] if gradients else [first]
