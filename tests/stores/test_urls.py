"""A URL is read as it was meant or refused, and no message shows a secret."""

import os
import subprocess
import sys
import traceback

import pytest

from keyengine import KeyEngineError, StoreError
from keyengine._util.redact import without_credentials
from keyengine.stores import open_store
from keyengine.wire.endpoints import check_endpoint
from stores.kit import names_of
from support import RedisServer, run_cli


def shown(error):
    return "".join(traceback.format_exception_only(error)) + (
        shown(error.__cause__) if error.__cause__ else ""
    )


@pytest.mark.parametrize(
    "ending",
    [
        "/db1",
        "/1/2",
        "/1x",
        "/-1",
        "/ 1",
        "/1#2",
        "?db=",
        "?db=one",
        "/1?db=2",
        "?db=1&db=2",
        "?db",
    ],
)
def test_a_redis_url_that_could_mean_another_database_is_refused(redis_server, ending):
    with pytest.raises(StoreError, match="cannot read the store's URL"):
        open_store(redis_server.url + ending)


@pytest.mark.parametrize(
    ("ending", "is_there"),
    [
        ("/3", True),
        ("/3/", True),
        ("?db=3", True),
        ("/3?db=3&socket_timeout=5", True),
        ("/", False),
    ],
)
def test_a_database_s_number_is_used(redis_server, ending, is_there):
    name = names_of()[0]
    open_store(redis_server.url + "/3").put(name, b"kv")
    assert open_store(redis_server.url + ending).contains([name]) == [is_there]


@pytest.mark.parametrize(
    "text",
    [
        *(
            "localhost:6379",
            "127.0.0.1:6379/0",
            "[::1]:6379",
            ":pw@localhost",
            " redis://localhost",
        ),
        *("redis:/localhost", "redis//localhost", "s3:bucket", "file://localhost2/kv"),
    ],
)
def test_an_address_does_not_become_a_folder(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="give ") as refusal:
        open_store(text, create=True)
    assert (refusal.value.reason, os.listdir()) == ("store_url", [])


def test_a_folder_of_any_name_can_be_meant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    name = names_of()[0]
    open_store("./host:1", create=True).put(name, b"kv")
    urls = ["host:1", "~/host:1", f"file://{tmp_path}/host:1", f"file://localhost{tmp_path}/host:1"]
    for url in urls:
        assert open_store(url, create=True).get(name) == b"kv"
    assert os.listdir() == ["host:1"]


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("s3://bucket/prefix", "top of a bucket"),
        ("s3://127.0.0.1:9000", "AWS_ENDPOINT_URL"),
        ("s3://bucket.s3.us-east-1.amazonaws.com", "AWS_ENDPOINT_URL"),
        ("s3://bucket?region=x", "not valid"),
        ("s3://bucket?lease=0", "not valid"),
        ("s3://", "not valid"),
    ],
)
def test_an_s3_url_is_a_bucket_and_no_more(url, advice):
    with pytest.raises(StoreError, match=advice):
        open_store(url)


@pytest.mark.parametrize(
    "template",
    [
        *(
            f"redis://nobody:hunter{mark}two@{{}}"
            for mark in ("", "/", "?", "#", "@", "[", "?a=", " ")
        ),
        "redis://user:hunter%2Ftwo@{}/db1",
        "redis://{}?password=huntertwo&username=nobody",
        "user:hunter/two@{}",
        "redis:/:huntertwo@{}",
        "s3://key:hunter/two@bucket",
        "https://user:huntertwo@{}",
    ],
)
def test_no_error_shows_a_password(redis_server, template):
    with pytest.raises(KeyEngineError) as refusal:
        open_store(template.format(f"127.0.0.1:{redis_server.port}"))
    assert "hunter" not in shown(refusal.value) and "two" not in shown(refusal.value)


def test_nor_does_a_server_that_quotes_its_arguments(tmp_path):
    gone = [word for name in ("HELLO", "AUTH") for word in ("--rename-command", name, "")]
    server = RedisServer(tmp_path, *gone)
    try:
        with pytest.raises(StoreError, match="unknown command") as refusal:
            open_store(f"redis://user:huntertwo@127.0.0.1:{server.port}")
    finally:
        server.kill()
    assert "huntertwo" not in shown(refusal.value)


def test_nor_does_a_url_in_the_wrong_place(redis_server):
    url = f"redis://:hunter/two@127.0.0.1:{redis_server.port}"
    with pytest.raises(KeyEngineError) as refusal:
        check_endpoint(url, has_curve=False, insecure=False)
    said = [shown(refusal.value), run_cli("store", url, status=2).stderr]
    assert all("127.0.0.1" in text and "hunter" not in text for text in said)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("no file 'redis://u:a b/c@h:1'", "no file 'redis://***@h:1'"),
        ("extra argument (u:p/w@h:6379)", "extra argument (***@h:6379)"),
        ("at 'redis://h?db=1&password=p'.", "at 'redis://h?db=1&password=***'."),
        ("the store redis://h:1/0 has m@1@0@ab@half", None),
        ("give redis://HOST:PORT; a key is MODEL@RANK", None),
        ("the endpoint 'ipc://@x' or ipc:///a@b", None),
    ],
)
def test_only_credentials_are_taken_out_of_a_message(message, expected):
    assert without_credentials(message) == (expected or message)


def test_without_boto3_the_extra_is_named():
    program = "import sys; sys.modules['boto3'] = None; import keyengine.__main__"
    done = subprocess.run(
        [
            sys.executable,
            "-P",
            "-c",
            f"{program}; keyengine.__main__.main()",
            "store",
            "--store=s3://b",
        ],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "extra `s3`" in done.stderr
