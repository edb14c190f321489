"""Takes what vLLM's own tower, or each of its modules, gives for one request."""

import contextlib
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from mm_conformance.protocol.engine import Refusal
from mm_conformance.worker.tracing import tracing

EXTENSION = f"{__name__}.TowerTap"
_METHODS = ("embed_multimodal", "get_multimodal_embeddings")


class TowerTap:
    """Mixed into vLLM's worker. Only plain values can be sent from there."""

    get_model: Any

    def mm_conformance_trace(self, folder: str, inside: list[str]) -> None:
        """Between layers, every card of a tensor-parallel group has the same numbers."""
        self._tracing = contextlib.ExitStack()
        # A module that vLLM could compile goes straight to `forward`, past its hooks.
        eager = (m for m in self.get_model().modules() if getattr(m, "do_not_compile", False))
        for kind in set(map(type, eager)):
            self._tracing.enter_context(patch.object(kind, "__call__", torch.nn.Module.__call__))
        if not getattr(self, "rank", 0):
            self._tracing.enter_context(tracing(self.get_model(), Path(folder), inside))

    def mm_conformance_end_trace(self) -> str:
        """Why it has failed, if it has."""
        try:
            self._tracing.close()
        except Refusal as error:
            return str(error)
        return ""

    def mm_conformance_tap(self) -> None:
        model = self.get_model()
        name = next(name for name in _METHODS if hasattr(model, name))
        embed, self._tapped = getattr(model, name), dict[str, Any]()

        def tapped(**inputs: Any) -> Any:
            outputs = embed(**inputs)
            self._tapped = {"embeds": outputs[0].float()}
            for grid in (value for key, value in inputs.items() if key.endswith("grid_thw")):
                self._tapped["grid_thw"] = grid.reshape(1, 3)
            return outputs

        setattr(model, name, tapped)

    def mm_conformance_untap(self) -> dict[str, tuple[str, tuple[int, ...], bytes]]:
        for name in _METHODS:
            vars(self.get_model()).pop(name, None)
        arrays = {name: np.asarray(value.cpu()) for name, value in self._tapped.items()}
        return {
            name: (each.dtype.name, each.shape, each.tobytes()) for name, each in arrays.items()
        }
