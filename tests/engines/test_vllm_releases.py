"""The adapter on the imports and signatures of the releases that vendors ship."""

import importlib
import os
import sys
from types import SimpleNamespace as Plain
from unittest.mock import MagicMock

import pytest

from mm_conformance.engines import Refusal, Setup, SetupError
from testbed.components import sources_of
from tests.engines.outline import Outline
from tests.families.cases import query_of

pytestmark = pytest.mark.real
RELEASES = [pytest.param("0.10.0", marks=pytest.mark.slow), "0.10.2", "0.17.1", "0.36.0"]
RELEASES.append(pytest.param("0.26.0", marks=pytest.mark.slow))


def output():
    completion = Plain(
        token_ids=[5], logprobs=[{5: Plain(logprob=-0.1)}], finish_reason="length", text=""
    )
    return Plain(outputs=[completion], metrics=None, prompt_token_ids=[1, 2])


@pytest.fixture
def start(llava, monkeypatch):
    """Gives the engine, and what `vllm.LLM` was asked."""

    def start(release, version=None, **setup):
        asked = {}

        def construct(self, kwargs, **named):
            sys.modules["vllm"].EngineArgs(**kwargs)
            asked["arguments"] = named | kwargs
            layers = Plain(num_hidden_layers=1)
            config = Plain(max_logprobs=20, dtype="torch.float32", hf_text_config=layers)
            self.llm_engine = Plain(model_config=config, vllm_config=MagicMock())

        def generate(prompts, **_):
            asked["prompts"] = prompts
            return [output() for _ in prompts]

        acts = {
            "__version__": version or release,
            "current_platform": Plain(
                is_rocm=bool, device_type="cuda", device_control_env_var="CUDA_VISIBLE_DEVICES"
            ),
            "LLM.__init__": construct,
            "LLM.generate": generate,
            "LLM.enqueue": generate,
            "LLM.sleep": lambda level, **_: asked.update(held=level == 0),
            "LLM.wait_for_completion": lambda **_: generate(asked["prompts"]),
            "LLM.get_metrics": lambda **_: [],
        }
        outline = Outline(sources_of(f"vllm=={release}"), "vllm", acts)
        monkeypatch.setattr(sys, "meta_path", [outline, *sys.meta_path])
        adapter = importlib.import_module("mm_conformance.engines.vllm.target")
        return adapter.VllmEngine(Setup(str(llava), **setup)), asked

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    yield start
    for name in [name for name in sys.modules if "vllm" in name.split(".")]:
        del sys.modules[name]
    vars(sys.modules["mm_conformance.engines"]).pop("vllm", None)


@pytest.mark.parametrize("release", RELEASES)
def test_it_imports_and_passes_only_what_the_release_has(start, release):
    engine, asked = start(release)
    media = importlib.import_module("mm_conformance.engines.vllm.media")
    assert (media.decodes_audio(), media.resamples()) == (True, not release.startswith("0.10"))
    queries = [query_of("image"), query_of("image", template="<|im_start|>{media}{prompt}")]
    assert [answer.tokens for answer in engine.generate(queries)] == [(5,), (5,)]
    is_new = not release.startswith("0.10")
    assert asked.get("held", False) == is_new
    assert (asked["arguments"].get("max_model_len") == -1) == is_new
    assert asked["arguments"].get("enable_mm_embeds", False) == is_new
    # Where it cannot be told to add no start token, it gets ids.
    assert ("prompt" in asked["prompts"][1]) == is_new


@pytest.mark.parametrize("release", RELEASES[1:])
def test_it_can_be_cut(start, release):
    engine, asked = start(release, layers=1)
    assert (engine.info.layers, asked["arguments"]["load_format"]) == (1, "first-layers")


def test_an_older_one_gets_one_line(start):
    with pytest.raises(SetupError, match=r"^vLLM 0.9.2 is too old. Use 0.10 or newer"):
        start("0.10.2", "0.9.2")


@pytest.mark.parametrize(("cards", "visible"), [(1, "5"), (2, "5,6")])
def test_a_cards_index_counts_among_the_visible_ones(start, cards, visible):
    engine, _ = start("0.17.1", device="cuda:1", options={"tensor_parallel_size": cards})
    assert (engine.info.device, os.environ["CUDA_VISIBLE_DEVICES"]) == ("cuda:1", visible)


def test_a_card_that_is_not_visible_is_named(start):
    with pytest.raises(SetupError, match="CUDA_VISIBLE_DEVICES has no card 3"):
        start("0.17.1", device="cuda:3")


def test_rays_workers_need_nothing_of_ours(start):
    engine, asked = start("0.17.1", options={"distributed_executor_backend": "ray"})
    assert "worker_extension_cls" not in asked["arguments"]
    assert not engine.info.gives_embeddings


def test_a_model_without_a_tower_refuses_to_embed(start):
    with pytest.raises(Refusal, match="takes no audio"):
        start("0.17.1")[0].embed(query_of("audio"))
