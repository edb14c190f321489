"""The several names of one device."""

DEVICE_NAMES = {"gaudi": "hpu", "ascend": "npu"}


def same_device(asked: str, actual: str) -> bool:
    """Whether every device in `actual` (such as `cuda:0+cuda:1`) is the one that was asked for."""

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
