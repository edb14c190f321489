"""The contract test, with a list of the engines that have passed it in this process."""

from mm_conformance import testing

PASSED = set()


def check_engine(engine, *args, **kwargs):
    info = testing.check_engine(engine, *args, **kwargs)
    PASSED.add(engine)
    return info
