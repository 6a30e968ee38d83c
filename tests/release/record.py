"""Pins a release: `PYTHONPATH=ITS_TREE python tests/release/record.py COMMIT PART...`.

Run each part with the Python of the environment that has its engine. A pin is never rewritten.
"""

import argparse
import json
import pkgutil
import sys
from pathlib import Path

PARTS = {
    "api": "release.api:record",
    "commands": "release.commands:record",
    "entry-points": "release.commands:record_entry_points",
    "pickles": "release.pickles:record",
    "names-sdk": "release.names_sdk:record",
    "names-trtllm": "release.names_trtllm:record",
    # .venvs/engines
    "api-lmcache": "release.api:record_lmcache",
    "pickles-lmcache": "release.pickles:record_lmcache",
    "names-transformers": "release.names_transformers:record",
    "names-vllm": "release.names_vllm:record",
    "options-vllm": "release.options_vllm:record",
    # .venvs/sglang
    "names-sglang": "release.names_sglang:record",
}


def as_text(value, indent=""):
    """JSON in which whatever fits on a line stands on one."""
    line = json.dumps(value)
    if len(line) <= 100 or not isinstance(value, dict | list):
        return line
    inner = indent + " "
    if isinstance(value, list):
        if all(isinstance(item, int) for item in value):
            return line
        rows = [inner + as_text(item, inner) for item in value]
        return "[\n" + ",\n".join(rows) + f"\n{indent}]"
    rows = [f"{inner}{json.dumps(name)}: {as_text(item, inner)}" for name, item in value.items()]
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


def main():
    import keyengine
    from release.pins import path_of

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    arguments = parser.parse_args()
    print(f"Recording {Path(keyengine.__file__).parent}")
    for part in arguments.parts:
        path = path_of(arguments.commit, part)
        if path.exists():
            sys.exit(f"{path} exists, and a pin is never rewritten")
        recorded = pkgutil.resolve_name(PARTS[part])()
        path.parent.mkdir(exist_ok=True)
        path.write_text(as_text(recorded) + "\n")
        print(f"{path}: {len(recorded)} entries")


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    main()
