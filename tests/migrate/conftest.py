import pytest

from migrate.fleet import Deployment
from support import RedisServer


@pytest.fixture
def deploy(tmp_path):
    """Makes a deployment on a directory."""
    (tmp_path / "store").mkdir()
    return lambda records, **settings: Deployment(tmp_path / "store", tmp_path, records, **settings)


@pytest.fixture
def own_redis(tmp_path):
    """A server that a test may restart or reconfigure."""
    server = RedisServer(tmp_path / "redis", "--appendonly", "yes", "--appendfsync", "always")
    yield server
    server.kill()
