"""Makes the flaws of a sampler, and spells out sampling parameters for their texts."""

from collections.abc import Collection

from mm_conformance.protocol.sampling import FIELDS, Sampling
from mm_conformance.results.checks import Flaw
from mm_conformance.settings.policy import SAMPLER

TROUBLE = "the sampler is wrong"


def sampler_flaw(symptom: str, text: str, step: int | None = None, request: int = 0) -> Flaw:
    """Return a flaw of the sampler. `symptom` is an id, by which like failures are grouped."""
    return Flaw(SAMPLER, text, step, request=request, trouble=TROUBLE, symptom=symptom)


def spelt(sampling: Sampling, names: Collection[str] = FIELDS) -> str:
    """List those of the named parameters that are in use, as in "temperature 0.7, top_k 5".

    A parameter that is no number is only named, since it may be long, or a part of a private
    request.
    """
    used = [name for name in FIELDS if name in names and name in ("temperature", *sampling.asked)]
    values = ((name, getattr(sampling, name)) for name in used)
    return ", ".join(
        f"{name} {value:g}" if isinstance(value, int | float) else name for name, value in values
    )
