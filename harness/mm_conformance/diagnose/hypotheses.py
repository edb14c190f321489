"""The known mistakes that the reference can imitate. To add a mistake, add a function here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mm_conformance.diagnose.constants import Constant
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Media, Modality
from mm_conformance.protocol.reference import Job, Mistake

Variants = Iterator[tuple[str, Job]]

_NORMALISATIONS: dict[str, dict[str, Any]] = {
    "none": {"do_normalize": False},
    "ImageNet's": {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]},
    "CLIP's": {
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
    "mean and deviation 0.5": {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    "no division by 255": {"do_rescale": False},
    "raw bytes": {"do_rescale": False, "do_normalize": False},
}
_ROPE_LAYOUTS = {
    "neighbours paired, as in GPT-J": "pairs",
    "halves paired, as in GPT-NeoX": "halves",
    "neighbours paired in the rotation but not in the frequencies": "pairs-rotated",
    "neighbours paired in the frequencies but not in the rotation": "pairs-in-tables",
}
_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2")
_LINEARS = ("_proj", "fc1", "fc2", "embed_tokens", "lm_head")
_NORMS, _ROTARIES = ("norm",), ("rotary_emb",)
_ENCODER_NAMES = ("vision", "visual", "audio", "connector", "projector", "model.encoder")


@dataclass(frozen=True)
class TrialMaterial:
    """The reference's job for a failing request, and what else is needed to imitate mistakes."""

    job: Job
    as_stored: tuple[Media, ...] = ()
    """The request's media as the files store it, without applying their EXIF orientation."""
    earlier: tuple[tuple[Media, ...], ...] = ()
    """The media of each of some requests that the target saw before the failing request."""
    model_rate: int | None = None
    target_uses_pillow: bool = False
    declares_weights: bool = False

    def with_mistake(self, cause: str, value: float = 0.0, way: str = "") -> Job:
        return replace(self.job, mistake=Mistake(cause, value, way))

    def with_media(self, media: tuple[Media, ...]) -> Job:
        return replace(self.job, query=replace(self.job.query, media=media))

    def with_data(self, change: Callable[[NDArray[Any]], NDArray[Any]], *kinds: Modality) -> Job:
        return self.with_media(
            tuple(
                replace(m, data=np.ascontiguousarray(change(m.data))) if m.modality in kinds else m
                for m in self.job.query.media
            )
        )

    def with_pixels(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> Job:
        return self.with_data(change, "image", "video")

    def with_options(self, **options: Any) -> Job:
        query = self.job.query
        if not query.media_of("image") and not query.media_of("video"):
            return self.job
        merged = {**query.processor_options, **options}
        return replace(self.job, query=replace(query, processor_options=merged))


@dataclass(frozen=True)
class Hypothesis:
    """A known mistake: its id, the stage it belongs to, its description, and how to imitate it."""

    cause: str
    stage: str
    sentence: str
    variants: Callable[[TrialMaterial], Variants]
    """Yields each way of making the mistake, as a name and a changed job for the reference.

    A job that comes back unchanged means that the variant does not apply to this request.
    """
    constant: Constant | None = None
    """For a wrong number in the model, how to search for the target's value. Otherwise None."""
    is_in_model: bool = False
    """Whether the mistake lies in the model's layers. A finding then names the variant too."""
    spares: tuple[str, ...] = ()
    """The endings of the names of modules that this mistake leaves right.

    Other faults can give the same logprobs, as a scaled `q_proj` and a wrong attention scale do. So
    the cause is not named if such a module is the first that computes wrongly.
    """


HYPOTHESES: dict[str, Hypothesis] = {}


def _hypothesis(cause: str, stage: str, sentence: str, **more: Any) -> Callable[..., Any]:
    def register(
        variants: Callable[[TrialMaterial], Variants],
    ) -> Callable[[TrialMaterial], Variants]:
        HYPOTHESES[cause] = Hypothesis(cause, stage, sentence, variants, **more)
        return variants

    return register


@_hypothesis("channels-swapped", "media", "the target sees red and blue swapped")
def _channels_swapped(material: TrialMaterial) -> Variants:
    yield "", material.with_pixels(lambda pixels: pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]])


@_hypothesis("mirrored", "media", "the target sees pictures mirrored")
def _mirrored(material: TrialMaterial) -> Variants:
    yield "left to right", material.with_pixels(lambda pixels: np.flip(pixels, -2))
    yield "top to bottom", material.with_pixels(lambda pixels: np.flip(pixels, -3))


@_hypothesis("resize-filter", "media", "the target scales pictures with another filter")
def _resize_filter(material: TrialMaterial) -> Variants:
    for name in ("BILINEAR", "BICUBIC", "NEAREST", "BOX", "HAMMING", "LANCZOS"):
        job = material.with_options(resample=int(Image.Resampling[name]))
        pillow = job is not material.job and (
            material.target_uses_pillow or name in ("BOX", "HAMMING")
        )
        yield name.lower(), replace(job, pillow_resizer=pillow)


@_hypothesis(
    "normalisation", "media", "the target normalises pixels with another mean or deviation"
)
def _normalisation(material: TrialMaterial) -> Variants:
    for name, options in _NORMALISATIONS.items():
        yield name, material.with_options(**options)


@_hypothesis("exif-ignored", "media", "the target ignores the EXIF orientation")
def _exif_ignored(material: TrialMaterial) -> Variants:
    yield "", material.with_media(material.as_stored)


@_hypothesis("alpha-dropped", "media", "the target drops transparency instead of compositing it")
def _alpha_dropped(material: TrialMaterial) -> Variants:
    def on_black(pixels: NDArray[Any]) -> NDArray[Any]:
        if pixels.shape[-1] == 3:
            return pixels
        return np.asarray((pixels[..., :3] * (pixels[..., 3:] / 255)).round(), np.uint8)

    yield "", material.with_data(lambda pixels: pixels[..., :3], "image")
    yield "to black", material.with_data(on_black, "image")


@_hypothesis("images-reordered", "prompt", "the target sees the images in another order")
def _images_reordered(material: TrialMaterial) -> Variants:
    media = material.job.query.media
    if len({item.modality for item in media}) == 1:
        yield "reversed", material.with_media(media[::-1])
        if len(media) > 2:
            yield "the first last", material.with_media((*media[1:], media[0]))
            yield "the last first", material.with_media((media[-1], *media[:-1]))


@_hypothesis("frames-reordered", "media", "the target sees other frames, or in another order")
def _frames_reordered(material: TrialMaterial) -> Variants:
    yield "reversed", material.with_data(lambda frames: frames[::-1], "video")
    yield "the first repeated", material.with_data(lambda f: f[[0] * len(f)], "video")

    def as_coded(frames: NDArray[Any]) -> NDArray[Any]:
        """Put every second frame behind the next one, as a video file stores its B-frames."""
        return frames[sorted(range(len(frames)), key=lambda n: n + 2 * (n % 2))]

    yield "in the order of their coding", material.with_data(as_coded, "video")


@_hypothesis("sample-rate", "media", "the target reads the audio at a wrong sample rate")
def _sample_rate(material: TrialMaterial) -> Variants:
    for rate in dict.fromkeys(
        filter(None, (material.model_rate, 8000, 22050, 24000, 44100, 48000))
    ):
        media = material.job.query.media
        misread = (replace(m, rate=float(rate)) if m.modality == "audio" else m for m in media)
        yield f"{rate} Hz", material.with_media(tuple(misread))


@_hypothesis("audio-channels", "media", "the target does not mix the audio's channels")
def _audio_channels(material: TrialMaterial) -> Variants:
    yield "the first alone", material.with_data(lambda channels: channels[:1], "audio")
    yield "the last alone", material.with_data(lambda channels: channels[-1:], "audio")
    yield "interleaved", material.with_data(lambda channels: channels.T.reshape(1, -1), "audio")


@_hypothesis("start-token-doubled", "prompt", "the target adds a second start token")
def _start_token_doubled(material: TrialMaterial) -> Variants:
    yield "", replace(material.job, double_start=True)


@_hypothesis("previous-media", "cache", "the target answers about an earlier request's media")
def _previous_media(material: TrialMaterial) -> Variants:
    for media in material.earlier:
        yield "", material.with_media(media)


@_hypothesis(
    "quantisation",
    "language-model",
    "the target's weights are quantised, although that was not declared",
)
def _quantisation(material: TrialMaterial) -> Variants:
    schemes = {"int8": Precision(weight_bits=8), "int4": Precision(weight_bits=4)}
    for group in (32, 64, 128):
        schemes[f"int4 group={group}"] = symmetric = Precision(weight_bits=4, group=group)
        schemes[f"int4 group={group} asymmetric"] = replace(symmetric, asymmetric=True)
    for name, scheme in {} if material.declares_weights else schemes.items():
        yield name, replace(material.job, precision=scheme)
        yield (
            f"{name}, with the head",
            replace(material.job, precision=replace(scheme, lm_head=True)),
        )
        if material.job.query.media:
            kept = replace(scheme, keep=_ENCODER_NAMES)
            yield f"{name}, but not the encoder", replace(material.job, precision=kept)


@_hypothesis(
    "rope-layout",
    "language-model",
    "the target's RoPE rotates other pairs of dimensions",
    is_in_model=True,
    spares=_LINEARS + _NORMS,
)
def _rope_layout(material: TrialMaterial) -> Variants:
    for name, way in _ROPE_LAYOUTS.items():
        yield name, material.with_mistake("rope-layout", way=way)


@_hypothesis(
    "activation",
    "language-model",
    "the target's MLPs use another activation",
    is_in_model=True,
    spares=_LINEARS + _NORMS + _ROTARIES,
)
def _activation(material: TrialMaterial) -> Variants:
    for name in _ACTIVATIONS:
        yield name, material.with_mistake("activation", way=name)


def _wrong_constant(cause: str, sentence: str, constant: Constant, spares: tuple[str, ...]) -> None:
    """Register a wrong number in the language model, whose variants come from a search."""
    more = {"constant": constant, "is_in_model": True, "spares": spares}
    _hypothesis(cause, "language-model", sentence, **more)(lambda _: iter(()))


_wrong_constant(
    "rope-base",
    "the target's RoPE has another base",
    Constant(lambda _: (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 1e7)),
    spares=_LINEARS + _NORMS,
)
_wrong_constant(
    "norm-epsilon",
    "the target's norms have another epsilon",
    Constant(lambda _: (1e-12, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1), is_logarithmic=False),
    spares=_LINEARS + _ROTARIES,
)
_wrong_constant(
    "attention-scale",
    "the target scales its attention scores by another factor",
    # The scale is left out, applied twice, or made from another width than the head's.
    Constant(lambda own: (1, own**2, *(own * 2**power for power in (-2, -1, -0.5, 0.5, 1, 2)))),
    spares=_LINEARS + _NORMS + _ROTARIES,
)
