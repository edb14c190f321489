"""Records what enters and leaves the layers of an MLX model, which has no hooks."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import numpy as np

from mm_conformance.protocol.codec import Array


def hidden_states(
    layers: Sequence[Any], positions: int, compute: Callable[[], object]
) -> list[Array]:
    """Return the first layer's input and each layer's output, while `compute` runs one sequence.

    The library may compute the sequence in several steps, and run ahead of its `positions`.
    """
    places = {id(layer): place for place, layer in enumerate(layers, 1)}
    parts: list[list[Any]] = [[] for _ in range(len(layers) + 1)]

    def recording(call: Any) -> Any:
        def recorded(layer: Any, states: Any, *args: Any, **kwargs: Any) -> Any:
            output = call(layer, states, *args, **kwargs)
            if place := places.get(id(layer)):
                parts[0] += [states] if place == 1 else []
                parts[place].append(output[0] if isinstance(output, tuple) else output)
            return output

        return recorded

    with contextlib.ExitStack() as patches:
        for kind in set(map(type, layers)):
            patches.enter_context(patch.object(kind, "__call__", recording(kind.__call__)))
        compute()
    joined = (mx.concatenate(steps, axis=-2) for steps in parts if steps)
    return [np.array(each.astype(mx.float32))[0, :positions] for each in joined]
