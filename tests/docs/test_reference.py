"""docs/api.md has every public name as it is today, and docs/architecture.md every package."""

import inspect
import pkgutil
import re

import pytest

import keyengine.adapters
from docs import reference
from release import api
from support import ROOT


def test_the_api_page_is_what_the_source_gives():
    written = reference.PAGE.read_text().splitlines()
    assert written == reference.render().splitlines(), f"run `{reference.REWRITE}`"


def entries():
    """The page's text for each `module:name`."""
    found = {}
    for section in reference.PAGE.read_text().split("\n## `")[1:]:
        module, _, _ = section.partition("`")
        for entry in section.split("\n- **`")[1:]:
            name = re.match(r"(?:async )?(\w+)", entry)[1]
            found[f"{module}:{name}"] = f"`{entry}"
    return found


def test_the_api_page_has_the_exported_names_and_no_others():
    drop_ins = [name for name in api.OTHER_NAMES if "placeholder_substitution" in name]
    exported = api.exported([*api.MODULES, "keyengine.adapters.lmcache"])
    needs_vllm = ["keyengine.adapters.vllm.scheduler:KeyedScheduler"]
    assert sorted(entries()) == sorted(exported + drop_ins + needs_vllm)


@pytest.mark.parametrize("module", api.MODULES)
def test_the_api_page_has_what_an_import_shows(module):
    """The page is read from the source, so the imported objects are a second opinion."""
    page = entries()
    for name in api.exported([module]):
        value = api.resolve(name)
        text = page[name]
        if inspect.isfunction(value):
            expected = list(inspect.signature(value).parameters)
        elif inspect.isclass(value):
            expected = [each for each in api.describe(value)["members"] if each[0] != "_"]
            bases = [base.__name__ for base in value.__mro__]
            text = " ".join(entry for key, entry in page.items() if key.split(":")[1] in bases)
        else:
            continue
        words = re.findall(r"\w+", " ".join(re.findall(r"`[^`]*`", text)))
        assert [each for each in expected if each not in words] == [], name


def test_the_library_page_names_the_modules_of_the_api_page():
    introduction, _, _ = (ROOT / "docs/library.md").read_text().partition("\n## ")
    named = {f"keyengine{name}" for name in re.findall(r"`(?:keyengine)?(\.\w+)", introduction)}
    listed = {".".join(module.split(".")[:2]) for module in reference.public_names()}
    assert named == listed - {"keyengine", "keyengine.producers"}


def test_the_architecture_page_names_every_package_and_root_module():
    _, _, packages = (ROOT / "docs/architecture.md").read_text().partition("\n## Packages")
    named = set(re.findall(r"^\|[^|]*\| `([\w/]+?)(?:\.py)?` \|", packages, re.M))
    root = {module.name for module in pkgutil.iter_modules(keyengine.__path__)}
    adapters = pkgutil.iter_modules(keyengine.adapters.__path__)
    present = root | {f"adapters/{module.name}" for module in adapters}
    # The C extension is built only where there is a compiler.
    assert named == present | {"_native"}
