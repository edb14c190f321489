"""Looks inside vLLM's workers, for the output of the tower (the media encoder), a trace of the
model's modules, or the roundings that the model has chosen."""

import contextlib
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from mm_conformance.protocol.engine import Refusal
from mm_conformance.protocol.modules import TraceScope
from mm_conformance.worker.roundings import roundings_of
from mm_conformance.worker.tracing import tracing

EXTENSION = f"{__name__}.TowerTap"
_METHODS = ("embed_multimodal", "get_multimodal_embeddings")


class TowerTap:
    """A mixin for vLLM's worker, whose methods the adapter calls through `collective_rpc`.

    The methods return only plain values, since nothing else can be sent back from a worker. They
    also work as plain functions on a worker without this mixin, and leave nothing behind on it.
    """

    get_model: Any

    def mm_conformance_roundings(self, dtype: str) -> list[str]:
        """Return the words of `--declare` for what this worker's model has chosen to round."""
        return roundings_of(self.get_model(), dtype)

    def mm_conformance_trace(self, folder: str, inside: list[str], linears: Any) -> None:
        """Start recording the inputs and outputs of the model's modules into `folder`.

        `inside` and `linears` are the fields of a `TraceScope`. Only the first worker records,
        since between layers every card of a tensor-parallel group holds the same numbers.
        """
        self._tracing = contextlib.ExitStack()
        # A module that vLLM could compile goes straight to `forward`, past its hooks.
        eager = (m for m in self.get_model().modules() if getattr(m, "do_not_compile", False))
        for kind in set(map(type, eager)):
            self._tracing.enter_context(patch.object(kind, "__call__", torch.nn.Module.__call__))
        if not getattr(self, "rank", 0):
            scope = TraceScope(tuple(inside), linears)
            self._tracing.enter_context(tracing(self.get_model(), Path(folder), scope))

    def mm_conformance_end_trace(self) -> str:
        """Stop the trace. Return the reason why it failed, or an empty string if it succeeded."""
        try:
            vars(self).pop("_tracing", contextlib.ExitStack()).close()
        except Refusal as error:
            return str(error)
        return ""

    def mm_conformance_tap(self) -> None:
        """Wrap the model's method that embeds media, so that its latest output is kept.

        Only the embeddings of that call's first piece of media are kept, with its `grid_thw` if it
        has one.
        """
        model = self.get_model()
        name = next(name for name in _METHODS if hasattr(model, name))
        embed, self._tapped = getattr(model, name), dict[str, Any]()

        def tapped(**inputs: Any) -> Any:
            outputs = embed(**inputs)
            self._tapped = {"embeds": outputs[0].float()}
            for key, value in inputs.items():
                if key.endswith("grid_thw"):
                    self._tapped["grid_thw"] = value.reshape(1, 3)
            return outputs

        self._tap = patch.object(model, name, tapped)
        self._tap.start()

    def mm_conformance_untap(self) -> dict[str, tuple[str, tuple[int, ...], bytes]]:
        """Stop capturing the encoder's output, and return its arrays as (dtype, shape, bytes).

        The keys are `embeds` and perhaps `grid_thw`. The result is empty if nothing was captured.
        """
        vars(self).pop("_tap").stop()
        tapped = vars(self).pop("_tapped")
        arrays = {name: np.asarray(value.cpu()) for name, value in tapped.items()}
        return {
            name: (each.dtype.name, each.shape, each.tobytes()) for name, each in arrays.items()
        }
