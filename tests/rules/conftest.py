from tests.survival.conftest import project  # noqa: F401
