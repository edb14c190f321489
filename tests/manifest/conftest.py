from tests.survival.conftest import project as project
