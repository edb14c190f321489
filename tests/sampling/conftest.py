import json

import pytest

from testbed.fakes.project import SAMPLER, Project
from testbed.fakes.toy import WORDS

PROMPTS = [f"Tell of the {name}." for name in ("apple", "birch", "cedar", "daisy", "elm", "fir")]
SCHEMA = {"type": "object", "required": ["legs"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "animal", "schema": SCHEMA}}


def sampling_project(folder, **config):
    """Return a project with no cases, whose text-only toy has a sampler and two words of JSON."""
    project = Project(folder, (), **{"targets": [{"name": "toy", "engine": SAMPLER}], **config})
    words = [*WORDS[:-2], json.dumps({"legs": 1}), json.dumps({})]
    project.model(modalities=["text"], words=words, can_end=False)
    return project


def sampled(project, name, *samplings, max_tokens=24, prompts=PROMPTS, **fields):
    """Write a case that asks each of the prompts with each of these parameters."""
    requests = [{"prompt": prompts, "sampling": each} for each in samplings]
    project.case(name, requests=requests, max_tokens=max_tokens, **fields)


@pytest.fixture
def project(tmp_path):
    return sampling_project(tmp_path)
