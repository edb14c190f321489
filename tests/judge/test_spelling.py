"""An engine's text against its tokens."""

from types import SimpleNamespace as Plain

import pytest

from mm_conformance.engines import Answer
from mm_conformance.judge.spelling import spelling_flaws
from mm_conformance.protocol.reference import ModelFacts

PIECES = ["</s>", "Hi", " there", "\ufffd", "<think>", "<|pad|>", "ж\ufffd"]


def flaws(tokens, spelt, text):
    scores = Plain(text=spelt, exact_text=None, piece=PIECES.__getitem__)
    return list(
        spelling_flaws(Answer(tokens, "length", text=text), scores, ModelFacts((), 6, (0,)))
    )


@pytest.mark.parametrize(
    ("tokens", "spelt", "text"),
    [
        ((1, 2), "Hi there", None),
        ((2, 1), "thereHi", " thereHi"),
        ((1, 0), "Hi", "Hi</s>"),
        ((1, 5, 2), "Hi there", "Hi <|pad|> there"),
        ((4, 1), "<think>Hi", "Hi"),
        ((1, 3, 3), "Hi\ufffd", "Hi"),
        ((1, 6), "Hiж\ufffd", "Hi"),
        ((2, 3), "there \ufffd", "there"),
        # A decoder for byte tokens gives up a whole run of them if its end is cut off.
        ((3, 3, 3, 3), "\ufffd" * 4, "你"),
        ((1, 3, 2), "Hi\ufffd there", "Hi\ufffd\ufffd there"),
    ],
)
def test_what_healthy_engines_differ_in_passes(tokens, spelt, text):
    assert flaws(tokens, spelt, text) == []


@pytest.mark.parametrize(
    ("tokens", "spelt", "text"),
    [
        ((1, 3, 3), "Hi🦜", "Hi\ufffd\ufffd"),
        ((1, 3, 3), "Hi🦜", "Hi"),
        ((3, 3, 1, 3), "🦜Hi\ufffd", "\ufffd\ufffdHi\ufffd"),
        ((1, 2), "Hi there", "Hithere"),
        ((1, 2), "Hi there", "Hi there there"),
        ((1, 2, 0), "Hi there", "Hi"),
        ((4, 1, 2, 2), "<think>Hi there there", "<think>Hitherethere"),
        ((1,), "Hi", ""),
    ],
)
def test_other_text_fails(tokens, spelt, text):
    (flaw,) = flaws(tokens, spelt, text)
    assert "where its tokens spell" in flaw.text
