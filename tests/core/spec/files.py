"""Writes the vectors beside schema2.json: `PYTHONPATH=tests python -m core.spec.files`."""

import json

from core.spec import content, names, refused_configs, refused_requests, requests
from core.spec.calls import Reference
from core.spec.notation import expanded, written
from support import ROOT

FOLDER = ROOT / "docs/vectors"
FILES = {
    "refusals.json": lambda: [
        *refused_configs.cases(),
        *refused_requests.cases(),
        *names.refusals(),
        *content.refusals(),
    ],
    "requests.json": requests.cases,
    "dtypes.json": names.dtypes,
    "names.json": names.stored,
    "content.json": content.cases,
}


def answer(implementation, case, part="input"):
    """What the call gives for one of the case's inputs, as JSON holds it."""
    result = getattr(implementation, case["call"])(**expanded(case[part]))
    return json.loads(json.dumps(result))


def routes(case):
    """The values of `Library`'s `as_lines` to try. The largest inputs are slow, and get one."""
    return [False] if "2^24+1" in case["name"] else [False, True]


def text_of(file):
    lines = []
    for case in FILES[file]():
        record = written({name: part for name, part in case._asdict().items() if part is not None})
        record["output"] = answer(Reference(), record)
        lines.append(json.dumps(record))
    return "[\n" + ",\n".join(lines) + "\n]\n"


def committed(file):
    return json.loads((FOLDER / file).read_text(encoding="utf-8"))


if __name__ == "__main__":
    for file in FILES:
        (FOLDER / file).write_text(text_of(file), encoding="utf-8")
