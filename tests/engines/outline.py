"""A package as its sources outline it: real modules, names and signatures, with no behaviour."""

import ast
import dataclasses
import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from unittest.mock import MagicMock


class Outline:
    """A finder for `sys.meta_path`. `acts` gives what some names are, or what they then do."""

    def __init__(self, root, package, acts):
        self._root, self._package, self._acts = root, package, acts

    def find_spec(self, name, *_):
        if name.partition(".")[0] != self._package:
            return None
        if not self._tree(name):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, _):
        return None

    def exec_module(self, module):
        module.__getattr__ = functools.cache(functools.partial(self._member, module.__name__))

    @functools.cache  # noqa: B019
    def _tree(self, name):
        path = self._root.joinpath(*name.split("."))
        files = filter(lambda file: file.is_file(), (path / "__init__.py", path.with_suffix(".py")))
        return next((ast.parse(file.read_bytes()) for file in files), None)

    def _member(self, module, name):
        if name in self._acts and not callable(self._acts[name]):
            return self._acts[name]
        for node in reversed(list(_statements(self._tree(module)))):
            if isinstance(node, ast.ImportFrom) and name in (a.name for a in node.names):
                is_package = self._root.joinpath(*module.split(".")).is_dir()
                anchor = module if is_package else module.rpartition(".")[0]
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), anchor)
                if source.startswith(self._package) and source != module:
                    return getattr(importlib.import_module(source), name)
            if isinstance(node, ast.ClassDef) and node.name == name:
                return self._class(module, node)
            if isinstance(node, ast.FunctionDef) and node.name == name:
                return self._function(node, name)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                return MagicMock()
        raise AttributeError(f"{module} has no {name}")

    def _class(self, module, node):
        if node.name.endswith("Error"):
            return type(node.name, (Exception,), {})
        bases = (getattr(sys.modules[module], ast.unparse(base), None) for base in node.bases)
        methods = {
            each.name: self._function(each, f"{node.name}.{each.name}")
            for each in node.body
            if (isinstance(each, ast.FunctionDef) and each.name[0] != "_") or _is_init(each)
        }
        fields = [(a.target.id, object, None) for a in node.body if isinstance(a, ast.AnnAssign)]
        return dataclasses.make_dataclass(
            node.name,
            fields,
            bases=tuple(base for base in bases if isinstance(base, type)),
            namespace=methods,
            init="__init__" not in methods,
        )

    def _function(self, node, name):
        arguments = node.args
        for argument in (each for each in ast.walk(arguments) if isinstance(each, ast.arg)):
            argument.annotation = None
        arguments.defaults = [ast.Constant(None) for _ in arguments.defaults]
        arguments.kw_defaults = [each and ast.Constant(None) for each in arguments.kw_defaults]
        act = self._acts.get(name, lambda **_: None if name.endswith("__") else MagicMock())
        return eval(f"lambda {ast.unparse(arguments)}: act(**locals())", {"act": act})


def _is_init(node):
    return isinstance(node, ast.FunctionDef) and node.name == "__init__"


def _statements(node):
    for child in ast.iter_child_nodes(node):
        yield child
        if isinstance(child, ast.If | ast.Try):
            yield from _statements(child)
