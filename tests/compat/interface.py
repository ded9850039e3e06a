"""Describes what the importable rankwatch offers: modules, public names, records and options.

The recorder runs this with a release's code, and the tests with today's. Only a record's fields
are described, never its class's name, since those of private classes may change.
"""

import argparse
import ast
import importlib
import inspect
import logging
import typing
from pathlib import Path
from types import GenericAlias, NoneType, UnionType

import rankwatch
from rankwatch.cli.arguments import grammar
from rankwatch.model.bundle import Bundle
from rankwatch.model.checkup import DaemonStatus
from rankwatch.model.nodes import MergedReport, Question, Reply
from rankwatch.model.record import Record, to_plain
from rankwatch.model.requests import OPERATIONS
from rankwatch.model.settings import RANGES, Settings

_PROTOCOL_METHODS = ("__init__", "__iter__", "__next__", "__aiter__", "__anext__")


def describe():
    records = {
        "bundle": Bundle,
        "status": DaemonStatus,
        "hosts question": Question,
        "hosts reply": Reply,
        "hosts report": MergedReport,
    }
    return {
        "public names": {name: _public(getattr(rankwatch, name)) for name in rankwatch.__all__},
        "records": {name: _shape(record) for name, record in records.items()},
        "requests": {op: _shape(request) for op, request in OPERATIONS.items()},
        "commands": {name: _options(parser) for name, parser in grammar()[1].items()},
        "settings": {
            name: {"default": default, "range": list(RANGES.get(name, ()))}
            for name, default in vars(Settings()).items()
        },
    }


def modules():
    """Each module, with the functions, classes and constants that it defines or exports."""
    package = Path(rankwatch.__file__).parent
    found = {}
    for path in sorted(package.rglob("*.py")):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        if path.stem != "__main__":  # importing it runs the command
            module = importlib.import_module(name.removesuffix(".__init__"))
            names = {*_defined_in(path), *getattr(module, "__all__", ())}
            found[module.__name__] = sorted(name for name in names if _is_offered(module, name))
    return found


def series(families):
    """Each metric's type, with the names of its samples and their labels."""
    return {
        family.name: {
            "type": family.type,
            "samples": {sample.name: sorted(sample.labels) for sample in family.samples},
            "causes": {
                sample.labels["cause"]: True
                for sample in family.samples
                if "cause" in sample.labels
            },
        }
        for family in families
    }


def _defined_in(path):
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    yield node.id


def _is_offered(module, name):
    if name.startswith("_") or name == "TYPE_CHECKING" or not hasattr(module, name):
        return False
    return not isinstance(getattr(module, name), typing.TypeVar | logging.Logger)


def _public(cls):
    described = {"module": cls.__module__, "members": {}}
    if issubclass(cls, Exception):
        described["is a"] = {base.__name__: True for base in cls.__mro__}
        described["members"] = {"code": cls.code, "exit_status": cls.exit_status}
        return described
    if issubclass(cls, Record):
        described["shape"] = _shape(cls)
    for name, member in inspect.getmembers(cls):
        is_constructor_of_record = name == "__init__" and issubclass(cls, Record)
        if is_constructor_of_record or (name.startswith("_") and name not in _PROTOCOL_METHODS):
            continue
        if isinstance(member, property):
            described["members"][name] = "property"
        # Streams are made by a client, so their constructors are private.
        elif inspect.isroutine(member) and (name != "__init__" or "Client" in cls.__name__):
            described["members"][name] = _signature(member)
    return described


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        "async": inspect.iscoroutinefunction(function),
        "required": [
            parameter.name for parameter in parameters if parameter.default is parameter.empty
        ],
        "parameters": {
            parameter.name: {
                "position": None if parameter.kind == parameter.KEYWORD_ONLY else position,
                "default": repr(parameter.default),
            }
            for position, parameter in enumerate(parameters)
        },
    }


def _shape(kind, within=()):
    """The form of a type on the wire. A field that is added must not become `required`."""
    if isinstance(kind, UnionType):
        (other,) = (member for member in kind.__args__ if member is not NoneType)
        return {"optional": _shape(other, within)}
    if isinstance(kind, GenericAlias):
        return {kind.__origin__.__name__: [_shape(item, within) for item in kind.__args__]}
    if kind in within:
        return "recursive"
    if issubclass(kind, Record):
        return {
            "fields": {name: _shape(field, (*within, kind)) for name, field in kind._types.items()},
            "required": sorted(kind._types.keys() - kind._defaults.keys()),
            "defaults": {name: to_plain(value) for name, value in kind._defaults.items()},
        }
    if issubclass(kind, tuple):
        return [_shape(item, within) for item in kind.__annotations__.values()]
    return kind.__name__


def _options(parser):
    return {
        spelling: {
            "values": action.nargs,
            "required": action.required,
            "default": None if action.default is argparse.SUPPRESS else action.default,
            "choices": dict.fromkeys(action.choices or (), True),
        }
        for action in parser._actions
        for spelling in action.option_strings or [action.dest]
    }
