"""The manual's examples run as they are printed."""

import io
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from keyengine import Config, KeyEngine
from keyengine.config import LegacyConfig
from keyengine.logs import read_log
from keyengine.migration import Migration
from keyengine.migration.reports import REASONS
from keyengine.stores import inventory, open_store
from support import ROOT

PAGES = ["library", "producers", "cli", "request-log", "stores", "legacy-schemas", "diagnosing"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run(program, folder):
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    env.pop("STORE", None)
    done = subprocess.run(program, cwd=folder, env=env, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_shell(page, folder):
    return run(["bash", "-euo", "pipefail", "-c", "\n".join(blocks(page, "sh"))], folder)


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_a_page_s_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    assert blocks(page, "(?:python|sh)")
    run([sys.executable, "-c", "\n".join(blocks(page, "python"))], tmp_path)
    printed = run_shell(page, tmp_path)
    assert all(output in printed for output in blocks(page, "text"))


def test_the_conformance_examples_pass_under_pytest(tmp_path):
    (tmp_path / "test_mine.py").write_text("\n".join(blocks("docs/conformance.md", "python")))
    assert "2 passed" in run([sys.executable, "-m", "pytest", "--import-mode=importlib"], tmp_path)


def test_the_runbook_from_status_to_prune(tmp_path):
    site = shutil.copytree(ROOT / "tests/data/lmcache-vectors/store-fs-builtin", tmp_path / "site")
    [config] = blocks("docs/migration.md", "toml")
    (site / "keyengine.toml").write_text(config)
    printed = run_shell("docs/migration.md", site)
    assert "Removed 10 entries" in printed and "Deleted 16 entries" in printed
    assert re.search(r"27 +24 .* req-c24992", printed) and re.search(
        r"17 +0 .* req-38b0e6", printed
    )
    assert [(h.schema, h.entries) for h in inventory.holdings(open_store(site / "data"))] == [
        (2, 10)
    ]


def test_the_example_migration_script_runs(tmp_path):
    (tmp_path / "0001_mine.py").write_text(*blocks("docs/writing-a-migration.md", "python"))
    store = open_store(ROOT / "tests/data/lmcache-vectors/store-fs-builtin/data")
    engine = KeyEngine(tomllib.loads(*blocks("docs/config.md", "toml")))
    report = Migration(engine, store, scripts=tmp_path).plan()
    assert (report.skipped["not_in_log"].entries, report.notes) == (16, ["Nothing was promoted."])


def test_the_example_log_line_is_read():
    [entry] = read_log(io.BytesIO(blocks("docs/request-log.md", "json")[0].encode()))
    assert entry.request.identity_fields() == ["mm", "lora", "cache_salt", "tags"]


def test_the_demo_shows_what_is_shared_and_where_keys_part(tmp_path):
    printed = run([sys.executable, ROOT / "examples/demo.py"], tmp_path)
    assert re.findall(r"part at chunk (\d)", printed) == ["2", "0", "0"]
    assert re.search(r"cat-again( +\w+\*){5}", printed)


def test_every_setting_and_reason_is_documented():
    settings = (ROOT / "docs/config.md").read_text()
    for name in Config.__struct_fields__ + LegacyConfig.__struct_fields__:
        assert re.search(rf"`\[?{name}\b", settings), name
    runbook = (ROOT / "docs/migration.md").read_text()
    assert [reason for reason in REASONS if f"`{reason}`" not in runbook] == []


def test_links_between_pages_lead_somewhere():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            # Beside an installed wheel there is no source to link to.
            if not (ROOT / "keyengine").exists() and not target.is_relative_to(ROOT / "docs"):
                continue
            text = target.read_text() if anchor and target.exists() else ""
            headings = [
                re.sub(r"[^\w -]", "", h).lower() for h in re.findall(r"^#+ (.*)", text, re.M)
            ]
            if not target.exists() or (
                anchor and anchor not in [h.replace(" ", "-") for h in headings]
            ):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
