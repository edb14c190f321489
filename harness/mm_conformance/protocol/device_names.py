"""Compares device names, since the same device can have several."""

DEVICE_NAMES = {"gaudi": "hpu", "ascend": "npu"}
"""The name that torch uses for each device that also goes by a product name."""


def same_device(asked: str, actual: str) -> bool:
    """Return whether every device in `actual`, such as `cuda:0+cuda:1`, is the device `asked`.

    Indices are compared only if both names have an index. Asking for `cuda` also accepts `rocm`.
    """

    def parse(name: str) -> tuple[str, str]:
        kind, _, index = name.lower().partition(":")
        return DEVICE_NAMES.get(kind, kind), index

    kind, index = parse(asked)
    # torch calls AMD's cards `cuda`, so its users do too.
    kinds = (kind, "rocm") if kind == "cuda" else (kind,)
    return all(
        found in kinds and (not index or not number or number == index)
        for found, number in map(parse, actual.split("+"))
    )
