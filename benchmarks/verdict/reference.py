"""The product's reference, with its encoder's outputs kept on disk from one run to the next."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mm_conformance.codec import digest
from mm_conformance.protocol.engine import Setup
from mm_conformance.reference.memo import EncoderMemo, _fingerprint
from mm_conformance.reference.transformers import TransformersReference


def kept(label: object, inputs: Any, compute: Callable[[], Any]) -> Any:
    path = Path("encoded") / digest([label, _fingerprint(inputs)])
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        torch.save(compute(), draft)
        draft.replace(path)
    return torch.load(path, weights_only=False)


class _DiskMemo(EncoderMemo):
    model = ""

    def _remembering(self, encode: Callable[..., Any], label: str) -> Callable[..., Any]:
        lean = super()._remembering(encode, label)
        return lambda *args, **kwargs: kept(
            [self.model, label], [args, sorted(kwargs.items())], lambda: lean(*args, **kwargs)
        )


class RememberingReference(TransformersReference):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.prompter.profile.separate_tiles:
            self._memo = _DiskMemo(0, separate_tiles=True)
            self._memo.model = setup.model
