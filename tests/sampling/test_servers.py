"""What the `openai` engine sends for `sampling`, and makes of the replies of known servers."""

from types import SimpleNamespace

import pytest

from mm_conformance.engines import Query, Refusal, Sampling
from mm_conformance.engines.openai import replies
from mm_conformance.engines.openai.sampled_replies import sampled_answer
from mm_conformance.engines.openai.samplers import SAMPLERS, sampler_of

PIECES = (b"", b"a", b" b", b" c", "é".encode()[:1], "é".encode()[1:], b"```")
END, A, B, C, FIRST_HALF, SECOND_HALF, FENCE = range(7)


class Bytes:
    def decode(self, row, **_):
        return b"".join(PIECES[token] for token in row).decode(errors="replace")


def choice(text, tokens, stop="length", index=0, top=(A, B)):
    listed = [{"id": token, "logprob": -1.0 - token} for token in top]
    steps = [{"id": token, "logprob": -1.0 - token, "top_logprobs": listed} for token in tokens]
    return {
        "index": index,
        "message": {"content": text},
        "logprobs": {"content": steps},
        "finish_reason": stop,
    }


def answer_to(*choices, max_tokens=4, **sampling):
    replies.collect([{"choices": choices}], reply := replies.Reply(), lambda: None)
    prompter = SimpleNamespace(tokenizer=Bytes(), end_ids=(END,))
    query = Query((), max_tokens=max_tokens, sampling=Sampling(**sampling))
    return sampled_answer(reply, query, prompter, replies.TokenLookup(Bytes()), 2)


def test_every_number_is_sent_under_the_servers_own_name():
    fields = SAMPLERS["llamacpp"].fields(Sampling(0.5))
    assert {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}.items() <= fields.items()
    assert SAMPLERS["vllm"].fields(Sampling(0.5))["top_k"] == -1


def test_a_servers_own_pages_tell_what_it_cannot_take_at_present():
    pages = {
        "metrics": 'vllm:spec_decode_num_draft_tokens_total{engine="0",model_name="a} b"} 0.0',
        "props": '{"total_slots":1,"model_path":"m"}',
    }
    telling, silent = SimpleNamespace(page=pages.get), SimpleNamespace(page=lambda _: "")
    assert set(sampler_of("vllm", telling).info.lacks) == {"min_p", "logit_bias"}
    assert "n" in sampler_of("llamacpp", telling).info.lacks
    assert [sampler_of(kind, silent) for kind in SAMPLERS] == list(SAMPLERS.values())


def test_a_chosen_token_that_is_listed_in_front_of_the_best_is_taken_out():
    answer = answer_to(choice(" c", [C], top=(C, A, B)), max_tokens=1)
    assert (answer.tokens, answer.top_ids.tolist()) == ((C,), [[A, B]])


def test_the_answers_to_n_are_kept_apart():
    answer = answer_to(choice("a", [A]), choice(" b", [B], index=1), max_tokens=1, n=2)
    assert [each.text for each in (answer, *answer.others)] == ["a", " b"]


@pytest.mark.parametrize(
    ("reply", "tokens", "is_partial"),
    [
        (choice("aé b", [A, FIRST_HALF, SECOND_HALF, B]), (A, FIRST_HALF, SECOND_HALF, B), False),
        (choice("aé b", [A, SECOND_HALF, B]), (A,), True),
        (choice("a b", [A], "stop"), (A,), True),
        (choice("a b", [A, B, END], "stop"), (A, B, END), False),
        (choice("x", [A], "stop"), (A,), False),
        (choice("a c c c", [A, B, C, C]), (A, B, C, C), False),
    ],
    ids=[
        "whole",
        "half-a-character-left-out",
        "stop-left-out",
        "ended",
        "other-text",
        "wrong-text",
    ],
)
def test_only_the_tokens_before_one_that_was_left_out_are_used(reply, tokens, is_partial):
    answer = answer_to(reply, stop=(" c",))
    assert (answer.tokens, answer.is_partial) == (tokens, is_partial)
    assert (answer.final_text if is_partial else answer.text) == reply["message"]["content"]


@pytest.mark.parametrize("is_json", [True, False])
def test_only_a_code_fence_around_json_may_be_missing_from_the_text(is_json):
    wanted = {"type": "json_object"} if is_json else None
    answer = answer_to(choice("a", [FENCE, A, FENCE, END], "stop"), response_format=wanted)
    assert (answer.text, answer.final_text) == ((None, "a") if is_json else ("a", None))


def test_fenced_json_is_still_held_to_its_tokens_and_cut_at_a_gap():
    wanted = {"response_format": {"type": "json_object"}}
    for text in ("x", ""):
        assert answer_to(choice(text, [FENCE, A, FENCE, END], "stop"), **wanted).text == text
    answer = answer_to(choice("aé b", [FENCE, A, SECOND_HALF, B, FENCE, END], "stop"), **wanted)
    assert (answer.tokens, answer.is_partial) == ((FENCE, A), True)


def test_a_gap_in_reasoning_is_found_by_its_broken_character():
    reply = choice(" b", [A, SECOND_HALF, B, END], "stop")
    reply["message"]["reasoning_content"] = "aé"
    answer = answer_to(reply)
    assert (answer.tokens, answer.is_partial, answer.final_text) == ((A,), True, " b")


def test_bare_text_is_refused():
    with pytest.raises(Refusal, match="no token ids"):
        answer_to(choice("a b", []))
