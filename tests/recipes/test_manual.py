"""The commands in docs/recipes.md."""

import re
import shlex

from mm_conformance.cli.main import main
from mm_conformance.cli.overrides import config_from
from testbed.components import ROOT


def test_every_recipe_has_a_command_that_names_its_model(monkeypatch):
    monkeypatch.chdir(ROOT)
    manual = (ROOT / "docs/recipes.md").read_text().replace("\\\n", " ")
    configs = [
        config_from(main.get_command(None, "run").make_context("run", shlex.split(line)).params)
        for line in re.findall(r"^mm-conformance run (.*)$", manual, re.MULTILINE)
    ]
    recipes = set((ROOT / "cases/recipes").glob("*/mm-conformance.json"))
    assert {ROOT / config.file for config in configs} == recipes
    assert all(config.model in manual for config in configs)
