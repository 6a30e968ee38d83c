import shutil
import tempfile
from pathlib import Path

import pytest

from keyengine import KeyEngine
from keyengine.stores import open_store
from wire.kit import SMALL, Service


@pytest.fixture
def engine():
    return KeyEngine(SMALL)


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "kv", create=True)


@pytest.fixture
def short_path():
    """pytest's own folders can be too long for a socket's address."""
    folder = tempfile.mkdtemp()
    yield Path(folder)
    shutil.rmtree(folder)


@pytest.fixture
def serve(short_path, store):
    started = []

    def start(*flags, url=store.url, **options):
        started.append(Service(short_path, url, *flags, **options))
        return started[-1]

    yield start
    for service in started:
        service.kill()
