import pytest
from hypothesis import HealthCheck, settings

from seaweed import Seaweed, confine_aws
from support import RedisCluster, RedisServer

_DEAD_ENDPOINT = confine_aws()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def _redis_server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@pytest.fixture(scope="session")
def _redis_cluster(tmp_path_factory):
    cluster = RedisCluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.kill()


@pytest.fixture(scope="session")
def _s3_server(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    yield server
    server.kill()


@pytest.fixture
def s3_server(_s3_server):
    """An empty bucket, with `url`, `bucket` and a boto3 `client`. The AWS settings lead to it."""
    _s3_server.flush()
    with _s3_server.as_the_endpoint():
        yield _s3_server


@pytest.fixture
def redis_server(_redis_server):
    """An empty single node, with `url` and a redis-py `client`."""
    _redis_server.flush()
    return _redis_server


@pytest.fixture
def redis_cluster(_redis_cluster):
    """An empty three-node cluster, with `url` and a redis-py `client`."""
    _redis_cluster.flush()
    return _redis_cluster


def _empty_store(request, tmp_path):
    if request.param != "directory":
        return request.getfixturevalue(request.param).url
    (tmp_path / "store").mkdir()
    return str(tmp_path / "store")


@pytest.fixture(params=["directory", "redis_server", "redis_cluster"])
def store_url(request, tmp_path):
    """An empty store of each kind that is quick to fill."""
    return _empty_store(request, tmp_path)


@pytest.fixture(params=["directory", "redis_server", "redis_cluster", "s3_server"])
def any_store_url(request, tmp_path):
    """An empty store of each kind."""
    return _empty_store(request, tmp_path)
