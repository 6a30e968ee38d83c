import pytest

from engines.transformers.builders import tiny_llm
from keyengine.stores import open_store


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "kv", create=True)


@pytest.fixture
def model():
    return tiny_llm()
