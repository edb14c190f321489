"""Prints as JSON the version of each module that is named in the arguments and is installed.

A version that cannot be told is `?`. `doctor` runs this file as a script in the interpreter of an
engine or of the reference.
"""

import importlib.metadata
import importlib.util
import json
import sys

if __name__ == "__main__":
    _owners: "dict[str, list[str]]" = getattr(importlib.metadata, "packages_distributions", dict)()
    _found = {}
    for _module in filter(importlib.util.find_spec, sys.argv[1:]):
        _names = _owners.get(_module)
        _found[_module] = importlib.metadata.version(_names[0]) if _names else "?"
    print(json.dumps(_found))
