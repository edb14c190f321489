import pytest

from testbed import miniatures
from testbed.fakes.project import Project


@pytest.mark.real
def test_a_warm_reference_and_the_judge_import_no_torch(tmp_path):
    miniatures.llava(tmp_path / "llava")
    project = Project(tmp_path, model="llava", reference="transformers", targets=[{}])
    assert project.command("record", "--out", "recorded").code == 0
    cold = project.command("score", "recorded", "--out", "cold")
    assert cold.code == 0, cold.output

    (tmp_path / "traps").mkdir()
    for library in ("torch", "transformers"):
        (tmp_path / f"traps/{library}.py").write_text("raise SystemExit('imported')")
    project.env["PYTHONPATH"] = str(tmp_path / "traps")
    for command in (("score", "recorded"), ("judge", "cold")):
        assert project.command(*command).results["cases"] == cold.results["cases"]
    assert project.command("score", "recorded", "--cache-dir", "empty").code == 3
