"""Finds the places in the source that change a job's evidence.

Evidence is `JobEvidence` and every record below it. A value is known to be evidence by its
annotation, by the value that it was taken from, or by a field name that only evidence has. A record
that a function has just made is not evidence yet.
"""

import ast
from collections import defaultdict
from enum import IntEnum
from functools import cache
from typing import NamedTuple, get_args

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.record import Record

MUTATING_METHODS = {
    "add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove", "reverse",
    "setdefault", "sort", "update", "__setattr__", "__delattr__", "__setitem__", "__delitem__",
}  # fmt: skip
# These change their first argument.
MUTATING_FUNCTIONS = {"setattr", "delattr", "setitem", "delitem", "insort", "heappush", "heappop"}
RETURNS_AN_ITEM = {"get", "max", "min", "next", "pop", "setdefault", "vars"}
RETURNS_A_NEW_CONTAINER = {
    "copy", "dict", "enumerate", "filter", "items", "iter", "list", "replace", "reversed", "sorted",
    "tuple", "values", "zip",
}  # fmt: skip
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
BINDINGS = (
    ast.arg, ast.Assign, ast.AnnAssign, ast.NamedExpr, ast.For, ast.AsyncFor, ast.comprehension,
)  # fmt: skip


class Kind(IntEnum):
    UNKNOWN = 0
    NEW = 1  # a record that was just made
    HOLDS = 2  # a new container or a shallow copy: only what is inside is evidence
    EVIDENCE = 3


class Write(NamedTuple):
    module: str
    line: int
    code: str


def _records_in(kind, found):
    if isinstance(kind, type) and not get_args(kind) and issubclass(kind, Record):
        if kind not in found:
            found.add(kind)
            for field in kind._types.values():
                _records_in(field, found)
    else:
        for argument in get_args(kind):
            _records_in(argument, found)
    return found


RECORDS = _records_in(JobEvidence, set())
RECORD_NAMES = {record.__name__ for record in RECORDS}
FIELDS = {field for record in RECORDS for field in record._types}
# The other records are also what sources put together, and parts of reports.
JOB_RECORDS = {"JobEvidence", "Member", "Node", "RankSlot", "Rhythm", "Silence", "SlotRecord"}
BUILDS_RECORDS = ("rankwatch.sources", "rankwatch.diagnosis")


@cache
def _nodes(tree):
    return list(ast.walk(tree))


def _parse(text):
    """Parse it, and give the variables of each comprehension names of their own."""
    tree = ast.parse(text)
    for number, node in enumerate(_nodes(tree)):
        if loops := getattr(node, "generators", None):
            bound = {_name(part) for loop in loops for part in ast.walk(loop.target)}
            for name in ast.walk(node):
                if isinstance(name, ast.Name) and name.id in bound:
                    name.id += f"_{number}"
    return tree


def _name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _declared(annotation, records=JOB_RECORDS):
    """What a value with this annotation is."""
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return _declared(ast.parse(annotation.value, mode="eval").body, records)
    if isinstance(annotation, ast.BinOp):
        return max(_declared(side, records) for side in (annotation.left, annotation.right))
    if not annotation or not any(_name(node) in records for node in ast.walk(annotation)):
        return Kind.UNKNOWN
    return Kind.HOLDS if isinstance(annotation, ast.Subscript) else Kind.EVIDENCE


def _inside(kind):
    return Kind.EVIDENCE if kind >= Kind.HOLDS else Kind.UNKNOWN


def _functions(tree):
    """Each outermost function with the class that it is in, or None."""
    for node in tree.body:
        owner = node if isinstance(node, ast.ClassDef) else None
        for inner in owner.body if owner else [node]:
            if isinstance(inner, FUNCTIONS):
                yield owner, inner


class Program:
    """The modules' sources, by module name."""

    def __init__(self, sources):
        self.trees = {module: _parse(text) for module, text in sources.items()}
        self.classes = set()
        self.declared = defaultdict(set)  # by the name of an attribute or a function
        self.changed_arguments = defaultdict(set)  # positions, by the name of the function
        other_fields = set()
        for tree in self.trees.values():
            for node in _nodes(tree):
                if isinstance(node, ast.ClassDef):
                    self.classes.add(node.name)
                    fields = [line for line in node.body if isinstance(line, ast.AnnAssign)]
                    for field in fields:
                        self.declared[_name(field.target)].add(_declared(field.annotation))
                    if node.name not in JOB_RECORDS:
                        other_fields |= {_name(field.target) for field in fields}
                elif isinstance(node, ast.Attribute) and _name(node.value) == "self":
                    other_fields |= {node.attr} if isinstance(node.ctx, ast.Store) else set()
            for owner, function in _functions(tree):
                self.declared[function.name].add(_declared(function.returns))
                changed = {_name(target) for _, target, field in _changes(function) if not field}
                for position, argument in enumerate(function.args.args[bool(owner) :]):
                    if argument.arg in changed and function.name != "__init__":
                        self.changed_arguments[function.name].add(position)
        self.unique_fields = FIELDS - other_fields

    def writes(self, module):
        """Yields each function of the module, with its class, and the nodes that write."""
        attributes = defaultdict(dict)  # of `self`, by class
        for owner, function in _functions(self.trees[module]):
            records = JOB_RECORDS if module.startswith(BUILDS_RECORDS) else RECORD_NAMES
            scope = _Scope(self, function, owner, attributes[owner], records)
            yield owner, function, list(scope.writes())

    def writers_in(self, modules):
        """The functions and classes that write, by themselves or through another."""
        writers, uses = set(), defaultdict(set)
        for module in modules:
            for owner, function, writes in self.writes(module):
                name = (owner or function).name
                writers |= {name} if writes else set()
                uses[name] |= {_name(node) for node in _nodes(function)}
        while more := {name for name, used in uses.items() if used & writers} - writers:
            writers |= more
        return writers

    def writes_outside(self, package, entry_points):
        """All writes outside `package`, and all uses there of its writers but `entry_points`."""
        inside = [module for module in self.trees if module.startswith(package)]
        writers = self.writers_in(inside) - entry_points
        found = []
        for module in self.trees.keys() - inside:
            nodes = [node for _, _, writes in self.writes(module) for node in writes]
            nodes += _uses(self.trees[module], package, writers)
            found += [Write(module, node.lineno, ast.unparse(node)) for node in nodes]
        return sorted(set(found))


def _uses(tree, package, names):
    """The nodes that import one of the package's `names`, or take it from an imported module."""
    modules = set()
    for node in _nodes(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if f"{node.module}.{alias.name}".startswith(package):
                    modules.add(alias.asname or alias.name)
                    if alias.name in names:
                        yield node
        elif isinstance(node, ast.Import):
            imported = [alias for alias in node.names if alias.name.startswith(package)]
            modules |= {alias.asname or alias.name for alias in imported}
    for node in _nodes(tree):
        if isinstance(node, ast.Attribute) and node.attr in names:
            source = ast.unparse(node.value)
            if source in modules or source.startswith(package):
                yield node


def _changes(function):
    """Yields each node that changes an object, that object, and the field if it sets one."""
    for node in _nodes(function):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield node, node.value, getattr(node, "attr", None)
        elif isinstance(node, ast.Attribute) and node.attr in MUTATING_METHODS:
            yield node, node.value, None
        elif isinstance(node, ast.Call) and _name(node.func) in MUTATING_FUNCTIONS and node.args:
            yield node, node.args[0], None


class _Scope:
    """One function with those nested in it. A name is the most that it is anywhere in there."""

    def __init__(self, program, function, owner, attributes, records):
        self._records = records
        self._program, self._function, self._attributes = program, function, attributes
        self._names = {"self": Kind.EVIDENCE} if owner and owner.name in RECORD_NAMES else {}
        self._containers = set()  # names for a list or a dict that is itself evidence
        bindings = [node for node in _nodes(function) if isinstance(node, BINDINGS)]
        for _ in range(3):  # a name can be used above the line that binds it
            for node in bindings:
                self._learn(node)

    def writes(self):
        for node, target, field in _changes(self._function):
            kind = self._kind(target)
            is_own = kind in (Kind.NEW, Kind.HOLDS) or _name(target) == "self"
            if kind == Kind.EVIDENCE or (field in self._program.unique_fields and not is_own):
                yield node
        for node in _nodes(self._function):
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                if node.target.id in self._containers:
                    yield node
            elif isinstance(node, ast.Call):
                positions = self._program.changed_arguments.get(_name(node.func), ())
                is_method = isinstance(node.func, ast.Attribute)
                changed = [value for at, value in enumerate(node.args) if at in positions]
                if is_method and node.func.attr in MUTATING_METHODS:
                    continue
                if Kind.EVIDENCE in map(self._kind, changed):
                    yield node

    def _learn(self, node):
        match node:
            case ast.arg():
                self._bind(ast.Name(node.arg), _declared(node.annotation, self._records))
            case ast.Assign():
                for target in node.targets:
                    self._assign(target, node.value)
            case ast.AnnAssign() | ast.NamedExpr():
                self._assign(node.target, node.value)
                if _declared(getattr(node, "annotation", None)):
                    self._bind(node.target, Kind.HOLDS)
            case ast.For() | ast.AsyncFor() | ast.comprehension():
                self._bind(node.target, _inside(self._kind(node.iter)))

    def _assign(self, target, value):
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._assign(*pair)
            return
        kind = self._kind(value)
        self._bind(target, _inside(kind) if isinstance(target, ast.Tuple) else kind)
        if kind == Kind.EVIDENCE and _name(value) in _CONTAINER_FIELDS:
            self._containers.add(_name(target))

    def _bind(self, target, kind):
        if isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self._bind(element, kind)
        elif isinstance(target, ast.Name):
            self._names[target.id] = max(kind, self._names.get(target.id, kind))
        elif isinstance(target, ast.Attribute) and _name(target.value) == "self":
            self._attributes[target.attr] = max(kind, self._attributes.get(target.attr, kind))

    def _kind(self, node):
        match node:
            case ast.Name():
                return self._names.get(node.id, Kind.UNKNOWN)
            case ast.Attribute():
                return self._kind_of_attribute(node)
            case ast.Subscript(slice=ast.Slice()):
                return min(self._kind(node.value), Kind.HOLDS)
            case ast.Subscript():
                return _inside(self._kind(node.value))
            case ast.Call():
                return self._kind_of_call(node)
            case ast.Await() | ast.NamedExpr() | ast.Starred():
                return self._kind(node.value)
            case ast.BoolOp():
                return max(map(self._kind, node.values))
            case ast.IfExp():
                return max(self._kind(node.body), self._kind(node.orelse))
            case ast.List() | ast.Tuple():
                return self._container_of(node.elts)
            case ast.ListComp(elt=ast.Call(func=ast.Attribute(attr="replace"))):
                return Kind.UNKNOWN  # copies
            case ast.ListComp(elt=ast.Tuple()) if self._records is JOB_RECORDS:
                return min(self._container_of([part]) for part in node.elt.elts)
            case ast.ListComp() | ast.GeneratorExp():
                return self._container_of([node.elt])
            case ast.DictComp():
                return self._container_of([node.value])
        return Kind.UNKNOWN

    def _kind_of_attribute(self, node):
        owner = self._kind(node.value)
        if owner >= Kind.HOLDS and node.attr in FIELDS:
            return Kind.EVIDENCE
        if _name(node.value) == "self" and node.attr in self._attributes:
            return self._attributes[node.attr]
        if owner == Kind.NEW:
            return Kind.UNKNOWN
        if node.attr in self._program.unique_fields or node.attr in ("job", "member"):
            return Kind.EVIDENCE
        return min(self._program.declared.get(node.attr, [Kind.UNKNOWN]))

    def _kind_of_call(self, node):
        name = _name(node.func)
        receiver = node.func.value if isinstance(node.func, ast.Attribute) else None
        sources = [receiver] if receiver else node.args
        if name in self._program.classes:
            return Kind.NEW
        if name == "from_dict":
            return _declared(receiver)
        if name in RETURNS_AN_ITEM:
            return _inside(self._container_of(sources))
        if name in RETURNS_A_NEW_CONTAINER:
            return self._container_of(sources)
        return max(self._program.declared.get(name, [Kind.UNKNOWN]))

    def _container_of(self, values):
        holds = any(self._kind(value) >= Kind.HOLDS for value in values)
        return Kind.HOLDS if holds else Kind.UNKNOWN


_CONTAINER_FIELDS = {
    field
    for record in RECORDS
    for field, kind in record._types.items()
    if getattr(kind, "__origin__", None) in (list, dict)
}
