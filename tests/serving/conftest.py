import shlex

import pytest

from testbed.fakes.project import SERVING, Project

# One round of episodes at this concurrency has about 330 requests.
SMALL = "--concurrency=10", "--requests=365"


def toy_project(folder, engine=SERVING, **config):
    config = {"targets": [{"name": "toy", "engine": engine}], "diagnosis_seconds": 100, **config}
    return Project(folder, **config)


def repeat(project, outcome, *more):
    """Run the command that the reports offer."""
    return project.command(*shlex.split(outcome.results["repeat"])[1:], *more)


def schedule(project, *bursts):
    """Write a schedule, each of whose bursts is a list of arrivals, and return its flag."""
    project.write("schedule.json", {"bursts": [{"arrivals": burst} for burst in bursts]})
    return "--schedule=schedule.json"


@pytest.fixture
def project(tmp_path):
    return toy_project(tmp_path)
