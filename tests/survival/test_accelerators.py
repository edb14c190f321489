"""What the harness does for any engine on a card, and says of it."""

import pytest

from testbed.fakes.project import Project


@pytest.mark.parametrize(
    ("flags", "seen"),
    [
        (["--dtype=float32"], "0 ieee 0"),
        (["--dtype=float32", "--engine-env=TRITON_F32_DEFAULT=tf32x3"], "0 tf32x3 0"),
        (["--dtype=float32", "--declare=tf32"], "$NVIDIA_TF32_OVERRIDE $TRITON_F32_DEFAULT 1"),
    ],
)
def test_float32_switches_tf32_off_unless_that_is_declared(tmp_path, flags, seen):
    project = Project(tmp_path, ["apple"])
    project.env["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"
    say = "$NVIDIA_TF32_OVERRIDE $TRITON_F32_DEFAULT $TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
    assert project.run(*flags, say=say).code == 0
    assert seen in (project.out / "logs/toy.log").read_text().splitlines()


def test_a_batch_that_was_not_one_is_said(tmp_path):
    project, requests = Project(tmp_path, ["apple"]), [{"prompt": "One"}, {"prompt": "Two"}]
    project.case("together", requests=requests)
    project.case("in-turn", requests=requests, sequential=True)
    (note,) = (note for note in project.run().results["notes"] if "shared a batch" in note)
    assert note.endswith(": together.")


def test_an_engine_without_embeddings_of_its_own_does_not_pass_such_a_case(tmp_path):
    project = Project(tmp_path, ["apple"])
    project.case("own", prompt="Hi", asset={"path": project.picture("a"), "send": "own-embeddings"})
    outcome = project.run()
    assert (outcome.code, outcome.statuses["own"]) == (3, "error")
    assert "gives no embeddings of its own" in outcome.cases["own"]["reason"]
