"""The command line and the entry points, and the changes that would break a script."""

from importlib import import_module, metadata

import click


def entry_points():
    installed = metadata.distribution("keyengine").entry_points
    return {f"{each.group}:{each.name}": each for each in installed}


def record_entry_points():
    """The function's name, but not its module, which may move."""
    return {name: each.attr for name, each in entry_points().items()}


def record():
    module = import_module(entry_points()["console_scripts:keyengine"].module)
    [root] = [value for value in vars(module).values() if isinstance(value, click.Group)]
    return describe(root)


def describe(command, path="keyengine", parent=None):
    """`command` and all below it, by the words that call them."""
    context = click.Context(command, parent, **command.context_settings)
    options, arguments = {}, []
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Argument):
            arguments.append(_describe_parameter(parameter))
            continue
        for spelling in parameter.opts + parameter.secondary_opts:
            options[spelling] = _describe_parameter(parameter)
    described = {path: {"arguments": arguments, "options": dict(sorted(options.items()))}}
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            described |= describe(command.get_command(context, name), f"{path} {name}", context)
    return described


def _describe_parameter(parameter):
    facts = parameter.to_info_dict()
    is_flag, default = facts.get("is_flag", False), facts["default"]
    if isinstance(default, list | tuple) and len(default) < 2:
        default = default[0] if default else None  # as it was before it could be repeated
    return {
        "is_flag": is_flag,
        "multiple": parameter.multiple or parameter.nargs == -1,
        "required": parameter.required,
        "default": bool(default) if is_flag else default,
    }


def breaks(released, current):
    """Each way in which a call of the `released` command could fail, or do something else."""
    before, after = (
        command["options"] | {f"argument {at}": it for at, it in enumerate(command["arguments"], 1)}
        for command in (released, current)
    )
    found = [f"{name} is gone" for name in before if name not in after]
    for name, new in after.items():
        old = before.get(name)
        if new["required"] and not (old and old["required"]):
            found.append(f"{name} has become required")
        if old is None:
            continue
        if old["multiple"] and not new["multiple"]:
            found.append(f"{name} cannot be repeated")
        if old["is_flag"] != new["is_flag"]:
            found.append(f"{name} takes {'no' if new['is_flag'] else 'a'} value")
        if old["default"] != new["default"] and not old["required"]:
            found.append(f"the default of {name} was {old['default']!r}, and is {new['default']!r}")
    return found
