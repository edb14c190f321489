"""The quick tests' one run of the real transformers target and the real reference."""

from mm_conformance.settings.target import Target
from testbed import miniatures
from tests.families.cases import cases_for, reasons, statuses


def test_a_healthy_miniature_passes_and_a_faulty_one_fails(judge, tmp_path):
    model, cases = miniatures.llava(tmp_path / "model"), cases_for("text", "image")
    faulty = miniatures.with_fault(model, tmp_path / "faulty", scale={"multi_modal_projector": 2})
    results = judge(model, cases, Target("healthy"), Target("faulty", model=str(faulty)))
    assert results.verdict_of("healthy") == "pass", reasons(results)
    assert statuses(results, "faulty") == {c: "fail" if "image" in c else "pass" for c in cases}
