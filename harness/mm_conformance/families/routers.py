"""Observes or overrides which experts the routers of a mixture of experts choose.

Routers differ from family to family, but nearly all choose with `topk`. So this module intercepts
the calls of `topk`.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

Choose = Callable[[int, Any, Any], Any]
"""A callback that can override a router's choice of experts.

Its arguments are the layer's number, the router's scores with a row for each token, and the expert
ids that the router chose. It returns the ids to use instead, or None to keep the choice.
"""


def expert_blocks(model: Any) -> dict[int, Any]:
    """Return the language model's modules that hold a router and experts, by layer number."""
    blocks = {}
    for name, module in model.get_decoder().named_modules():
        number = re.search(r"(?:^|\.)(\d+)(?:\.|$)", name)
        if number and isinstance(getattr(module, "experts", None), torch.nn.Module):
            blocks[int(number[1])] = module
    return blocks


@contextlib.contextmanager
def choosing(model: Any, choose: Choose) -> Iterator[None]:
    """Call `choose` each time that one of the model's routers picks experts inside this context.

    Only routers that pick with `topk` are seen. `choose` gets the layer's number, the router's
    scores and the chosen ids. If it returns ids, the router takes those experts instead. A router
    that first picks among groups of experts calls `choose` for the groups too.
    """
    with contextlib.ExitStack() as hooks:
        for layer, block in expert_blocks(model).items():
            mode = _TopkInterceptor(functools.partial(choose, layer))
            hooks.enter_context(block.register_forward_pre_hook(mode.begin, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(mode.end, always_call=True))
        yield


class _TopkInterceptor(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Passes each per-token `topk` result to a callback, while one block of experts is running.

    If the callback returns ids, they replace the ids that `topk` chose.
    """

    def __init__(self, choose: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self._choose, self._rows = choose, set[tuple[int, ...]]()

    def begin(self, _: Any, args: Any, kwargs: dict[str, Any]) -> None:
        tokens = next(filter(torch.is_tensor, (*args, *kwargs.values()))).shape[:-1]
        self._rows = {tuple(tokens), (tokens.numel(),)}
        self.__enter__()

    def end(self, *_: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores, shape = args[0], result.indices.shape
        if tuple(scores.shape[:-1]) not in self._rows or scores.shape[:-1] != shape[:-1]:
            return result
        ids = self._choose(scores.flatten(0, -2), result.indices.flatten(0, -2))
        if ids is None:
            return result
        return torch.return_types.topk((scores.gather(-1, ids.view(shape)), ids.view(shape)))


class RoutingLog:
    """Records which experts each token of a batch is routed to, while the model generates."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._steps: dict[int, list[Any]] = {layer: [] for layer in expert_blocks(model)}
        self._latest: dict[int, Any] = {}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the routers' choices are noted."""
        return choosing(self._model, lambda layer, _, ids: self._latest.update({layer: ids}))

    def end_step(self) -> None:
        """Store each layer's latest choice of experts. Call this after every forward pass."""
        for layer, steps in self._steps.items():
            steps.append(self._latest.pop(layer, None))

    def of_batch(self, size: int, tokens: int) -> Any:
        """Return the chosen expert ids in the shape (requests, tokens, layers, experts).

        `size` is the number of requests. A layer that takes fewer experts than another is padded
        with -1. Return None unless every layer that has experts was seen to route exactly `tokens`
        tokens of each request.
        """
        layers = list(self._steps.values())
        if not layers or any(ids is None or len(ids) % size for each in layers for ids in each):
            return None
        width = max(ids.shape[1] for steps in layers for ids in steps)

        def by_request(ids: Any) -> Any:
            padded = torch.nn.functional.pad(ids, (0, width - ids.shape[1]), value=-1)
            return padded.view(size, -1, width)

        joined = [torch.cat(list(map(by_request, steps)), 1).cpu() for steps in layers]
        is_whole = all(each.shape[1] == tokens for each in joined)
        return torch.stack(joined, 2).numpy() if is_whole else None
