"""Prompts that are sized to the model."""

import pytest

from mm_conformance.cases.filling import SAMPLE_SENTENCES, as_recorded, filled, filler_text
from mm_conformance.protocol.reference import Sizes

# A token for each word.
SAMPLE = len(filler_text(SAMPLE_SENTENCES).split())


def sized(folder, size, context, windows=(), prompt=40):
    case = folder.read({"messages": [{"role": "user", "content": [{"filler": size}, "Hi"]}]})
    return case, filled(case, Sizes(SAMPLE, (prompt,), context, windows), [prompt])


@pytest.mark.parametrize(
    ("size", "context", "windows", "least", "most"),
    [
        (2150, 8192, (), 2150, 2250),
        ("context", 2048, (), 1800, 2048 - 40 - 32),
        ("context", 131072, (), 8192, 9000),
        ("window", 131072, (512, 4096, 32768), 4096, 4600),
    ],
)
def test_it_has_the_tokens_that_it_asks_for(folder, size, context, windows, least, most):
    plain, case = sized(folder, size, context, windows)
    assert least < len(case.requests[0].messages[0].parts[0].split()) <= most
    assert (case.unfit, case.digest()) == ("", plain.digest())
    assert as_recorded(plain, case) == case


@pytest.mark.parametrize(
    ("size", "prompt", "reason"),
    [
        (2000, 40, "the model's 2048 tokens"),
        ("window", 40, "no attention window"),
        (9, "it cuts", "it cuts"),
    ],
)
def test_what_does_not_fit_says_why(folder, size, prompt, reason):
    assert reason in sized(folder, size, 2048, prompt=prompt)[1].unfit
