"""Layers that several networks share."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Classifier(nn.Module):
    """Hidden layers and a linear head. With no hidden layer, the input is the representation."""

    def __init__(
        self,
        width: int,
        hidden: Sequence[int],
        classes: int,
        *,
        dropout: float,
        self_normalising: bool = False,
    ) -> None:
        super().__init__()
        widths = [width, *hidden]
        self.body = nn.Sequential()
        for before, after in itertools.pairwise(widths):
            with skipping_initialisation(self_normalising):
                linear = nn.Linear(before, after)
            if self_normalising:
                # A variance of 1 / fan-in keeps the activations at SELU's fixed point.
                nn.init.normal_(linear.weight, std=before**-0.5)
                nn.init.zeros_(linear.bias)
                self.body.extend([linear, nn.SELU(), nn.AlphaDropout(dropout)])
            else:
                self.body.extend([linear, nn.ReLU(), nn.Dropout(dropout)])
        self.head = nn.Linear(widths[-1], classes)

    def represent(self, features: Tensor) -> Tensor:
        return self.body(features)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.body(features))


def skipping_initialisation(skip: bool) -> AbstractContextManager[Any]:
    """Leave new layers without random weights: drawing them takes seconds in a large network."""
    return _NoRandomFill() if skip else nullcontext()


class _NoRandomFill(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)
