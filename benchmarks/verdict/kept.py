"""Keeps the planted engine's encoder outputs on disk from one run to the next."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mm_conformance.protocol.codec import digest
from mm_conformance.reference.memo import fingerprint


def kept(label: object, inputs: Any, compute: Callable[[], Any]) -> Any:
    path = Path("encoded") / digest([label, fingerprint(inputs)])
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        torch.save(compute(), draft)
        draft.replace(path)
    return torch.load(path, weights_only=False)
