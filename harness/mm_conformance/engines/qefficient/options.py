"""The options of the `qefficient` engine."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Options:
    stage: Literal["pytorch", "onnx", "qaic"] | None = None
    prompt_len: int = 128
    """A prompt is fed in chunks of this many tokens."""
    ctx_len: int = 2048
    kv_offload: bool = False
    full_batch_size: int | None = None
    """Switches continuous batching on, with this many slots."""
    num_speculative_tokens: int = 0
    processor: str | None = None
    """A checkpoint that gives the prompts and the images, for a model without a processor."""
    export_dir: str | None = None
    onnx: str | list | None = None  # type: ignore[type-arg]
    qpc: str | list | None = None  # type: ignore[type-arg]
    """An export or a compiled program. With `kv_offload`, the encoder's and the decoder's."""
    device_group: tuple[int, ...] | None = None
    compile_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The graphs take an input of one token for a step of decoding.
        if not max(1, self.num_speculative_tokens) < self.prompt_len <= self.ctx_len:
            raise ValueError("prompt_len must exceed 1 and num_speculative_tokens, and fit ctx_len")
        if self.num_speculative_tokens < 0 or (self.full_batch_size or 0) < 0:
            raise ValueError("full_batch_size and num_speculative_tokens cannot be negative")
        for name, given in (("onnx", self.onnx), ("qpc", self.qpc)):
            if given and len(paths(given)) != 1 + self.kv_offload:
                raise ValueError(f"{name} must be one path, or with kv_offload a list of two")


def paths(given: str | list[Any]) -> list[str]:
    return [given] if isinstance(given, str) else list(map(str, given))
