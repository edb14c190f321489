"""How a request asks for its tokens to be chosen, and what an engine says about its sampler."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

Stage = Literal["temperature", "top_k", "top_p", "min_p"]
"""A step of a sampler that follows the penalties. All but the temperature are called *cuts*."""

PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# vLLM takes a temperature below this for 0.
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Sampling:
    """A request's sampling parameters. They have vLLM's names, meanings and defaults.

    Attributes:
        temperature: The number by which the logits are divided. 0 chooses the best token.
        top_p: The probability that the allowed tokens must have together. 1 allows all.
        top_k: The number of best tokens that are allowed. 0 allows all.
        min_p: The least probability of an allowed token, as a share of the best token's.
        repetition_penalty: The number by which the positive logit of a token in the prompt or the
            answer is divided. A negative logit is multiplied by it.
        presence_penalty: What is taken from the logit of a token that the answer already has.
        frequency_penalty: What is taken from a logit for each time that the answer has its token.
        logit_bias: What is added to a token's logit, by the token's id written as a string.
        min_tokens: The number of tokens before which the answer may not end.
        stop: Texts that end the answer. The answer's own text leaves them out.
        stop_token_ids: Further tokens that end the answer.
        seed: The seed of the request's own random numbers. None leaves them to the engine.
        n: The number of answers. An engine returns all but the first in `Answer.others`.
        response_format: The JSON that the answer must be, as in an OpenAI-style request, or None.
    """

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, float] = field(default_factory=dict, hash=False)
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    seed: int | None = None
    n: int = 1
    response_format: dict[str, Any] | None = field(default=None, hash=False)

    @property
    def asked(self) -> tuple[str, ...]:
        """The names of the parameters that are not at their defaults."""
        return tuple(name for name in FIELDS if getattr(self, name) != getattr(_DEFAULT, name))

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def is_random(self) -> bool:
        """Whether a step can have more than one right token, other than by a tie."""
        return not self.is_greedy and self.top_k != 1

    @property
    def keeps_best(self) -> bool:
        """Whether each token must be the one with the model's highest logit."""
        changes = {*PENALTIES, "logit_bias", "min_tokens", "response_format"}
        return not self.is_random and changes.isdisjoint(self.asked)

    @property
    def boosted_ids(self) -> list[int]:
        """The ids of the tokens that `logit_bias` makes likelier."""
        return [int(token) for token, bias in self.logit_bias.items() if bias > 0]

    @property
    def json_schema(self) -> dict[str, Any] | None:
        """The schema that `response_format` stands for, or None if the answer is free text."""
        if self.response_format is None:
            return None
        return dict(self.response_format.get("json_schema", {}).get("schema", {"type": "object"}))

    @property
    def distribution(self) -> str:
        """A key that is equal for parameters that differ only in `seed` and `n`."""
        return json.dumps(asdict(replace(self, seed=None, n=1)), sort_keys=True)

    def of_answer(self, index: int) -> "Sampling":
        """Return the parameters that ask for only one of the `n` answers, as vLLM derives them."""
        return replace(self, n=1, seed=None if self.seed is None else self.seed + index)


FIELDS = tuple(each.name for each in fields(Sampling))
GREEDY = Sampling(temperature=0.0)
_DEFAULT = Sampling()


@dataclass(frozen=True)
class SamplerInfo:
    """What an engine's own sampler takes, and the conventions by which it is judged.

    The defaults are vLLM's. Every sampler is taken to apply `logit_bias` first, then the repetition
    penalty, and then the other two penalties.

    Attributes:
        lacks: The reason why the engine cannot take a parameter, by the parameter's name.
        order: The order in which the temperature and the cuts follow the penalties.
        penalises_prompt: Whether the presence and frequency penalties count the prompt's tokens.
        bans_end: Whether `ignore_eos` keeps an end token from being chosen at all.
        shows_all_tokens: Whether an answer's `tokens` are always whole. They then include the end
            token, the stop token or the tokens of the stop string that ended the answer.
        speculates: Whether a step can accept several drafted tokens, and so pass a stop string.
        least_temperature: The temperature to which the engine raises a lower one that is not 0.
    """

    lacks: dict[str, str] = field(default_factory=dict)
    order: tuple[Stage, ...] = ("temperature", "min_p", "top_k", "top_p")
    penalises_prompt: bool = False
    bans_end: bool = False
    shows_all_tokens: bool = True
    speculates: bool = False
    least_temperature: float = 0.01

    def __post_init__(self) -> None:
        if sorted(self.order) != ["min_p", "temperature", "top_k", "top_p"]:
            raise ValueError("order must name temperature, top_k, top_p and min_p once each")
