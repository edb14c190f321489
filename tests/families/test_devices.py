"""What a user is told about a device that torch cannot use."""

import pytest

from mm_conformance.protocol.engine import SetupError

pytestmark = pytest.mark.real


def test_an_error_without_a_message_is_named_by_its_type(monkeypatch):
    import torch

    from mm_conformance.families.devices import find_device

    def absent(*arguments, **options):
        raise NotImplementedError

    monkeypatch.setattr(torch, "ones", absent)
    with pytest.raises(SetupError, match=r"cannot use 'xpu' \(NotImplementedError"):
        find_device("xpu")
