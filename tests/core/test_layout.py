"""Rules of the layout that the import check cannot see."""

import ast
from pathlib import Path

import keyengine

PACKAGE = Path(keyengine.__file__).parent
PHASES = {"legacy", "dual", "native"}


def compares_a_phase(node):
    if not isinstance(node, ast.Compare):
        return False
    parts = list(ast.walk(node))
    has_name = any(isinstance(part, ast.Constant) and part.value in PHASES for part in parts)
    return has_name and "phase" in ast.unparse(node)


def test_only_the_phase_policy_compares_a_phase_s_name():
    comparing = [
        file.relative_to(PACKAGE).as_posix()
        for file in PACKAGE.rglob("*.py")
        # The reference shares no code with the rest.
        if file.parent.name != "reference"
        and any(map(compares_a_phase, ast.walk(ast.parse(file.read_bytes()))))
    ]
    assert comparing == ["legacy/phases.py"]
