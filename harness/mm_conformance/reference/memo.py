"""Remembers the outputs of a model's media encoders, so that passes need not encode media again."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mm_conformance.reference.disk_cache import DiskCache
from mm_conformance.reference.recent import RecentResults, tensors_in

_ENCODERS = ("get_image_features", "get_video_features", "get_audio_features")


class EncoderMemo:
    """Remembers encoder outputs, in memory and in `disk_cache` if there is one.

    Memory holds the most recently used outputs, up to `most_bytes`. With `separate_tiles`, each
    tile of an image is encoded and remembered by itself.
    """

    def __init__(
        self, most_bytes: int, disk_cache: DiskCache | None, *, separate_tiles: bool
    ) -> None:
        self._outputs = RecentResults(most_bytes)
        self._disk_cache = disk_cache
        self._separate_tiles = separate_tiles

    @contextlib.contextmanager
    def serving(self, model: Any, variant: str) -> Iterator[None]:
        """Make the model's encoders reuse remembered outputs, inside the `with` block.

        `variant` names the model's precision, weights and adapter, so that their outputs are kept
        apart.
        """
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
            key = label + fingerprint([args, sorted(kwargs.items())])
            output = self._outputs.get(
                key, lambda: self._fetched(key, lambda: encode(*args, **kwargs), device)
            )
            return type(output)(**output) if isinstance(output, dict) else output

        return remembered

    def _fetched(self, key: str, encode: Callable[[], Any], device: Any) -> Any:
        """Return an encoder's output from the disk cache, or else from `encode()`.

        A new output loses its inner hidden states, and is offered to the disk cache if there is
        one.
        """
        disk = self._disk_cache
        if disk and (output := disk.get(key, "bulky", device)) is not None:
            return output
        output = _without_inner_states(encode())
        if disk:
            disk.put(key, "bulky", output)
        return output


def _tile_by_tile(encode: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an image encoder so that it is called once for each tile, and join the outputs."""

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


def _without_inner_states(output: Any) -> Any:
    """Return an encoder's output without its hidden states and attentions.

    They are far larger than the features, which are all that the language model takes. An output
    that has no features in `pooler_output` is returned unchanged.
    """
    if not isinstance(output, dict) or output.get("pooler_output") is None:
        return output
    last, features = output.get("last_hidden_state"), tensors_in(output["pooler_output"])
    # Qwen2.5-Omni uses the last hidden state, which in its case is the features themselves.
    is_inner = not torch.is_tensor(last) or last.numel() != sum(f.numel() for f in features)  # type: ignore[union-attr]
    unused = ["hidden_states", "attentions"]
    if is_inner:
        unused.append("last_hidden_state")
    return type(output)(**{name: value for name, value in output.items() if name not in unused})


def fingerprint(value: Any) -> str:
    """Return a text that is equal for equal tensors, or for equal lists of them and of settings."""
    if torch.is_tensor(value):
        content = value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return f"{value.dtype}{tuple(value.shape)}{hashlib.sha256(content).hexdigest()}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(fingerprint, value))}]"
    return repr(value)
