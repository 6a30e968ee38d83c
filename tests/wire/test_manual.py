"""The manual's Python examples run as they stand, against a real server."""

import re
import shutil
import subprocess
import sys

import pytest

from support import BASE, ROOT


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("service.md", "0 0 None\n"),
        ("protocol.md", "{'op': 'hit', 'tokens': 0, 'chunks': 0, 'schema': None}\n"),
    ],
)
def test_the_examples_run(serve, short_path, page, printed):
    service = serve(settings=BASE, bind=f"ipc://{short_path}/lookup.sock")
    shutil.copy(service.config, short_path / "engine.toml")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    outputs = [
        subprocess.check_output([sys.executable, "-c", code], cwd=short_path, text=True)
        for code in examples
    ]
    assert "".join(outputs) == printed
