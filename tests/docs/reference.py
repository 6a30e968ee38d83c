"""Writes docs/api.md: `python tests/docs/reference.py`.

It reads the package's source and imports no public name, since LMCache's need their engines.
"""

import ast
import copy
import functools
import re
from pathlib import Path
from typing import NamedTuple

import keyengine

PAGE = Path(__file__).resolve().parents[2] / "docs/api.md"
PACKAGE = Path(keyengine.__file__).parent
REWRITE = "python tests/docs/reference.py"
INTRODUCTION = f"""\
# API reference

Every public name, with the first paragraph of its docstring. [The library page](library.md) has
examples, and [the glossary](glossary.md) the terms. The package is typed, so an editor shows the
types of the arguments. `{REWRITE}` writes this page from the source.
"""

_DROP_INS = {
    "keyengine.producers.placeholder_substitution": [
        "apply_mm_hashes_to_token_ids",
        "mm_hash_to_token_values",
    ]
}
_MADE_BY_THE_LIBRARY = {"Context", "Keys", "LegacyKeys", "RequestKeys", "Tracker"}
_NOT_PUBLIC = {"VLLMAdapter.shared"}
_WITHOUT_DOCSTRING = {
    "CHUNK_LAYOUT": "The `[layout]` of `PrefixCache`'s chunks, for a connector that shares them.",
    "CopyOutcome": 'What `Store.copy` did. "gone": the source was evicted or rewritten meanwhile.',
    "Generation": "The model's `output`, the tokens that were loaded, and the reason for a bypass.",
}
_ENGINES = ("lmcache", "vllm")
_RECORDS = {"NamedTuple", "Struct"}
_PLUMBING = _RECORDS | {"ABC", "Generic"}
_SPECIAL_METHODS = {
    "__aenter__": "`async with`",
    "__call__": "calls",
    "__contains__": "`in`",
    "__enter__": "`with`",
    "__getitem__": "indexing",
    "__iter__": "iteration",
    "__len__": "`len`",
}
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


class Definition(NamedTuple):
    module: str
    node: ast.stmt | None  # None for what lies outside keyengine


class Member(NamedTuple):
    signature: str
    meaning: str = ""


def _file(module):
    path = PACKAGE.joinpath(*module.split(".")[1:])
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@functools.cache
def _tree(module):
    return ast.parse(_file(module).read_text())


def _name(statement):
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
        case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
            return statement.name
    return None


def _find(module, name):
    """Follows imports to where `name` is defined."""
    if module.partition(".")[0] != "keyengine":
        return Definition(module, None)
    if name.startswith("stock."):  # the seam that stands for LMCache
        return Definition("lmcache", None)
    for statement in reversed(_tree(module).body):
        if _name(statement) == name:
            return Definition(module, statement)
    for statement in ast.walk(_tree(module)):
        for alias in statement.names if isinstance(statement, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                return _find(statement.module, alias.name)
    return Definition("builtins", None)


@functools.cache
def public_names():
    """By module, as docs/library.md defines them."""
    adapters = sorted(path.parent.name for path in PACKAGE.glob("adapters/*/__init__.py"))
    tools = ("audit", "explain", "logs", "migration", "stores", "testing", "wire")
    modules = [
        "keyengine",
        *(f"keyengine.adapters.{name}" for name in adapters),
        "keyengine.adapters.vllm.scheduler",
        *(f"keyengine.{name}" for name in tools),
    ]
    lists = {module: _find(module, "__all__").node for module in modules}
    exported = {module: ast.literal_eval(node.value) for module, node in lists.items() if node}
    return exported | _DROP_INS


def _is_public(name):
    return any(name in names for names in public_names().values())


def _meaning(node):
    paragraph, _, _ = (ast.get_docstring(node) or "").partition("\n\n")
    return " ".join(paragraph.split())


def _type(annotation, separator):
    """Nothing for a type that would tell a reader nothing."""
    text = ast.unparse(annotation).replace("'", "") if annotation else "Any"
    return "" if text in ("Any", "None") or re.search(r"\b_", text) else separator + text


def _parameters(function):
    arguments = copy.deepcopy(function.args)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(arguments))


def _decorators(function):
    return {ast.unparse(each).rpartition(".")[2] for each in function.decorator_list}


def _is_property(function):
    return bool(_decorators(function) & {"property", "cached_property", "setter"})


def _signature(function):
    if _is_property(function):
        return function.name + _type(function.returns, ": ")
    words = [
        kind.replace("abstractmethod", "abstract")
        for kind in ("abstractmethod", "classmethod", "staticmethod")
        if kind in _decorators(function)
    ]
    if isinstance(function, ast.AsyncFunctionDef):
        words.append("async")
    call = f"{function.name}({_parameters(function)}){_type(function.returns, ' -> ')}"
    return " ".join([*words, call])


def _bases(cls):
    names = [ast.unparse(base).partition("[")[0] for base in cls.node.bases]
    return {name.removeprefix("stock."): _find(cls.module, name) for name in names}


def _lineage(cls):
    """The class and its private bases, oldest first. A public base has an entry of its own."""
    private = [base for name, base in _bases(cls).items() if base.node and not _is_public(name)]
    return [*(each for base in private for each in _lineage(base)), cls]


def _outer_bases(cls):
    return {
        name: base
        for each in _lineage(cls)
        for name, base in _bases(each).items()
        if base.node is None or _is_public(name)
    }


def _body(cls):
    return [statement for each in _lineage(cls) for statement in each.node.body]


def _fields(cls):
    is_dataclass = any("dataclass" in ast.unparse(each) for each in cls.node.decorator_list)
    if not is_dataclass and not _outer_bases(cls).keys() & _RECORDS:
        return []
    return [statement for statement in _body(cls) if isinstance(statement, ast.AnnAssign)]


def _field_parameter(field):
    match field.value:
        case None:
            return field.target.id
        case ast.Call(keywords=[ast.keyword(arg="default_factory", value=factory)]):
            return f"{field.target.id}={ast.unparse(factory)}()"
    return f"{field.target.id}={ast.unparse(field.value)}"


def _constructor(cls):
    """None for a class that callers do not build."""
    if cls.node.name in _MADE_BY_THE_LIBRARY:
        return None
    if fields := _fields(cls):
        is_keyword_only = any(keyword.arg == "kw_only" for keyword in cls.node.keywords)
        return ", ".join(["*"] * is_keyword_only + list(map(_field_parameter, fields)))
    initializers = [each for each in _body(cls) if _name(each) == "__init__"]
    return _parameters(initializers[-1]) if initializers else None


def _set_on_self(function):
    return [
        node.attr
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    ]


def _members(cls):
    """An engine's hooks are left out: the engine declares them, and is the one that calls them."""
    has_hooks = any(base.module.startswith(_ENGINES) for base in _outer_bases(cls).values())
    in_constructor = [] if _constructor(cls) is None else _fields(cls)
    members = {}
    for statement in _body(cls):
        name = _name(statement)
        if name is None or statement in in_constructor:
            continue
        if has_hooks and not (isinstance(statement, _FUNCTIONS) and _is_property(statement)):
            continue
        if name == "__init__":
            members = {each: Member(each) for each in _set_on_self(statement)} | members
        elif isinstance(statement, _FUNCTIONS):
            members[name] = Member(_signature(statement), _meaning(statement))
        elif isinstance(statement.value, ast.Constant):
            members[name] = Member(f"{name} = {ast.unparse(statement.value)}")
        else:
            members[name] = Member(name + _type(getattr(statement, "annotation", None), ": "))
    return {
        name: member
        for name, member in members.items()
        if name in _SPECIAL_METHODS
        or not (name.startswith("_") or f"{cls.node.name}.{name}" in _NOT_PUBLIC)
    }


def _class_entry(cls, meaning):
    parameters = _constructor(cls)
    signature = cls.node.name if parameters is None else f"{cls.node.name}({parameters})"
    bases = [f"`{name}`" for name in _outer_bases(cls) if name not in _PLUMBING]
    members = _members(cls)
    special = [words for name, words in _SPECIAL_METHODS.items() if members.pop(name, None)]
    plain = [f"`{member.signature}`" for member in members.values() if not member.meaning]
    sentences = [meaning]
    for label, items in (("Base:", bases), ("It has", plain), ("It supports", special)):
        if items:
            sentences.append(f"{label} {', '.join(items)}.")
    return [
        f"- **`{signature}`**: {' '.join(sentences)}",
        *(f"  - `{each.signature}`: {each.meaning}" for each in members.values() if each.meaning),
    ]


def _entry(module, name):
    found = _find(module, name)
    assert found.node is not None, f"{module} exports {name}, and keyengine does not define it"
    has_docstring = isinstance(found.node, ast.ClassDef | _FUNCTIONS) and _meaning(found.node)
    meaning = has_docstring or _WITHOUT_DOCSTRING.get(name)
    assert meaning, f"{module}.{name} is public; give it a docstring"
    if isinstance(found.node, ast.ClassDef):
        return _class_entry(found, meaning)
    if isinstance(found.node, _FUNCTIONS):
        return [f"- **`{_signature(found.node)}`**: {meaning}"]
    return [f"- **`{name} = {ast.unparse(found.node.value)}`**: {meaning}"]


def render():
    sections = [INTRODUCTION]
    for module, names in public_names().items():
        lines = [line for name in names for line in _entry(module, name)]
        sections.append("\n".join([f"## `{module}`", "", *lines, ""]))
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render())
