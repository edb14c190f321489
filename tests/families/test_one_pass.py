"""The reference's one pass against the model's own `generate`, and its own check of that."""

import pytest
import torch
import transformers

from mm_conformance.errors import InputError
from mm_conformance.protocol.engine import Setup, SetupError
from mm_conformance.protocol.reference import Job
from mm_conformance.reference import forward
from mm_conformance.reference.transformers import TransformersReference
from mm_conformance.settings.target import Target
from testbed import miniatures
from testbed.families.catalogue import SEEING
from tests.families.cases import cases_for, query_of, statuses

pytestmark = pytest.mark.real


@pytest.fixture(autouse=True)
def gradients_as_they_were():
    with torch.no_grad():
        yield


def reference_for(model, **settings):
    return TransformersReference(Setup(str(model), **settings))


def test_the_sample_has_thirty_architectures():
    assert len(SEEING) >= 30


@pytest.mark.parametrize("name", SEEING)
def test_one_pass_gives_what_generate_does(miniature, name):
    reference, query = reference_for(miniature(name)), query_of("image", max_tokens=8)
    (answer,) = reference.generate([query])
    ids = torch.tensor([*answer.top_ids.tolist(), [0] * answer.top_k]).numpy()
    scored = reference.score(Job(query, answer.tokens), ids)
    assert scored.prompt_ids == answer.prompt_ids
    assert scored.logprobs[:-1, : answer.top_k] == pytest.approx(answer.top_logprobs, abs=1e-3)
    # A pass that never looked at the picture would agree too.
    other = reference.score(Job(query_of("image", 1), answer.tokens), ids)
    assert abs(other.logprobs - scored.logprobs)[:-1, : answer.top_k].max() > 1e-2


@pytest.mark.parametrize("most_bytes", [None, 1], ids=["resident", "streamed"])
def test_the_reference_notices_that_its_pass_lets_the_answer_see_ahead(
    miniature, monkeypatch, most_bytes
):
    reference, extended = (
        reference_for(miniature("paligemma"), most_bytes=most_bytes),
        forward._extended,
    )
    reference.check_itself(query_of("image"))

    def all_prefix(inputs, tokens):
        whole = extended(inputs, tokens)
        return whole | {"token_type_ids": torch.zeros_like(whole["token_type_ids"])}

    monkeypatch.setattr(forward, "_extended", all_prefix)
    with pytest.raises(SetupError, match="from the model's own `generate`"):
        reference.check_itself(query_of("image"))


def test_a_streamed_reference_checks_itself_on_few_layers(tmp_path, capsys):
    reads = []
    for layers in (2, 8):
        model = miniatures.qwen3_moe(tmp_path / str(layers), layers=layers)
        reference_for(model, most_bytes=1).check_itself(query_of("text"))
        reads.append([line for line in capsys.readouterr().out.splitlines() if "sweep" in line])
    assert reads[0] == reads[1] != []


def test_a_model_that_cannot_be_driven_stops_the_run_before_the_target(judge, tmp_path):
    model = miniatures.llava(tmp_path / "model")
    broken = miniatures.with_fault(model, tmp_path / "broken", processor={"patch_size": 28})
    never = Target("never", options={"no_such_option": 1})
    with pytest.raises(InputError, match=r"cannot drive it with image, as in image.*do not match"):
        judge(broken, cases_for("text", "image"), never)


def test_cases_with_a_wrong_template_are_not_taken_for_such_a_model(judge, tmp_path):
    good = cases_for("image")["image"]
    bad = dict.fromkeys("abc", good | {"prompt_template": "{prompt}", "max_tokens": 2})
    results = judge(miniatures.llava(tmp_path / "model"), {"good": good, **bad})
    assert statuses(results, "itself") == {"good": "pass", **dict.fromkeys("abc", "error")}


@pytest.mark.parametrize("kind", ["BertModel", "BertForSequenceClassification", "LlamaModel"])
def test_an_embedder_or_a_reranker_is_told_that_it_does_not_generate(judge, tmp_path, kind):
    kind, tokenizer = getattr(transformers, kind), miniatures.smollm2_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = kind.config_class(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    for part in (kind(config), tokenizer):
        part.save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=f"is a {kind.__name__}, which does not generate"):
        judge(tmp_path / "model", cases_for("text"))
