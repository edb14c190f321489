"""Encodes each distinct piece of media once."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mm_conformance.reference.recent import Recent, tensors_in
from mm_conformance.reference.shelf import Shelf

_ENCODERS = ("get_image_features", "get_video_features", "get_audio_features")


class EncoderMemo:
    """The most recently used encoder outputs, up to a size, and behind them those on the shelf."""

    def __init__(self, most_bytes: int, shelf: Shelf | None, *, separate_tiles: bool) -> None:
        self._outputs, self._shelf, self._separate_tiles = Recent(most_bytes), shelf, separate_tiles

    @contextlib.contextmanager
    def serving(self, model: Any, variant: str) -> Iterator[None]:
        """`variant` tells one twin's outputs from another's."""
        if model.config.is_encoder_decoder:
            places = [(model.get_encoder(), "forward")]
        else:
            places = [(model.base_model, n) for n in _ENCODERS if hasattr(model.base_model, n)]
        for owner, name in places:
            encode = self._remembering(getattr(owner, name), f"{variant} {name}", model.device)
            setattr(owner, name, _tile_by_tile(encode) if self._separate_tiles else encode)
        try:
            yield
        finally:
            for owner, name in places:
                delattr(owner, name)

    def _remembering(
        self, encode: Callable[..., Any], label: str, device: Any
    ) -> Callable[..., Any]:
        def remembered(*args: Any, **kwargs: Any) -> Any:
            key = label + _fingerprint([args, sorted(kwargs.items())])
            output = self._outputs.get(
                key, lambda: self._fetched(key, lambda: encode(*args, **kwargs), device)
            )
            return type(output)(**output) if isinstance(output, dict) else output

        return remembered

    def _fetched(self, key: str, encode: Callable[[], Any], device: Any) -> Any:
        if self._shelf and (output := self._shelf.get(key, device)) is not None:
            return output
        output = _essentials(encode())
        if self._shelf:
            self._shelf.put(key, output)
        return output


def _tile_by_tile(encode: Callable[..., Any]) -> Callable[..., Any]:
    def tiled(pixel_values: Any, pixel_attention_mask: Any = None, **kwargs: Any) -> Any:
        masks = pixel_attention_mask
        outputs = [
            encode(tile, None if masks is None else masks[:, index : index + 1], **kwargs)
            for index, tile in enumerate(pixel_values.split(1, dim=1))
        ]
        features = [getattr(output, "pooler_output", output) for output in outputs]
        joined: Any = torch.cat([part for each in features for part in tensors_in(each)])
        if not isinstance(outputs[0], dict):
            return joined
        return type(outputs[0])(pooler_output=joined if torch.is_tensor(features[0]) else [joined])

    return tiled


def _essentials(output: Any) -> Any:
    """Without the tower's inner states, which are far larger than what the model goes on with."""
    if not isinstance(output, dict) or output.get("pooler_output") is None:
        return output
    last, features = output.get("last_hidden_state"), tensors_in(output["pooler_output"])
    # Qwen2.5-Omni goes on with its last state, which then is the features themselves.
    is_inner = not torch.is_tensor(last) or last.numel() != sum(f.numel() for f in features)  # type: ignore[union-attr]
    unused = "hidden_states", "attentions", *["last_hidden_state"] * is_inner
    return type(output)(**{name: value for name, value in output.items() if name not in unused})


def _fingerprint(value: Any) -> str:
    if torch.is_tensor(value):
        content = value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return f"{value.dtype}{tuple(value.shape)}{hashlib.sha256(content).hexdigest()}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_fingerprint, value))}]"
    return repr(value)
