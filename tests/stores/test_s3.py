"""What is particular to S3, on a real server. test_stores.py has what all stores share."""

import json
import signal
import subprocess
import sys
import time
from collections import Counter
from itertools import count

import pytest

from keyengine import Request, StoreError, wire
from keyengine.stores import Hit, erase, lookup, open_store
from migrate.fleet import StockWriter
from stores.kit import P, legacy_names, names_of
from stores.s3_proxy import Proxy, Reply, error
from support import BASE, command, json_lines, make_engine, run_cli, write_config, write_log


@pytest.fixture
def proxy(s3_server):
    proxy = Proxy(s3_server.port)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
    proxy.stop()


@pytest.fixture
def moves(s3_server):
    """Ten legacy entries that are in the bucket, each with its new name."""
    old = legacy_names()
    for name in old:
        s3_server.write(name.replace("/", "_"), name.encode())
    return list(zip(open_store(s3_server.url).find(old), names_of(), strict=True))


def test_tags_that_share_an_object_are_not_served(s3_server):
    plain, slashed, scored = (legacy_names(tags={"t": tag})[0] for tag in ("a-b", "a/b", "a_b"))
    StockWriter(s3_server.url).write({plain: b"kv", slashed: b"kv"})
    store = open_store(s3_server.url)
    assert store.contains([plain, slashed, scored]) == [True, False, False]
    assert store.flatten(slashed) == store.flatten(scored)


def upload_in_parts(server, key, payload):
    """As LMCache does with a large chunk."""
    client, where = server.client, {"Bucket": server.bucket, "Key": key}
    where["UploadId"] = client.create_multipart_upload(**where)["UploadId"]
    part = client.upload_part(**where, PartNumber=1, Body=payload)
    parts = {"Parts": [{"PartNumber": 1, "ETag": part["ETag"]}]}
    client.complete_multipart_upload(**where, MultipartUpload=parts)


def test_an_upload_in_parts_that_is_rewritten_at_the_last_moment_is_not_copied(s3_server, proxy):
    old, new = legacy_names("mp")[0], names_of()[0]
    upload_in_parts(s3_server, old, b"judged")
    store, rewritten = open_store(s3_server.url), []

    def rewriting(request):
        if new in request.path and "x-amz-copy-source-if-unmodified-since" in request.headers:
            rewritten.append(upload_in_parts(s3_server, old, b"another"))
        return request.forward()

    proxy.answer = rewriting
    [outcome] = store.copy([(store.find([old])[0], new)])
    # A server that can match such an object's ETag is never asked by time.
    assert (outcome, store.get(new)) == (("gone", None) if rewritten else ("copied", b"judged"))


def test_a_copy_has_its_source_s_version_whatever_its_etag(s3_server):
    """On AWS, a copy of an upload in parts has another ETag. Here a rewrite gives it one."""
    old, [first, second, *_], client = legacy_names("mp")[0], names_of(), s3_server.client
    upload_in_parts(s3_server, old, b"kv")
    store = open_store(s3_server.url)
    [(source, _)] = store.scan()
    assert source.version.endswith("-1") and store.copy([(source, first)]) == ["copied"]
    metadata = client.head_object(Bucket=s3_server.bucket, Key=first)["Metadata"]
    client.put_object(Bucket=s3_server.bucket, Key=first, Body=b"kv", Metadata=metadata)
    [copy] = store.find([first])
    assert copy.version == source.version and store.copy([(copy, second)]) == ["copied"]


def test_many_names_are_listed_and_few_are_asked_for(s3_server, proxy):
    engine = make_engine(chunk_size=8)
    keys = engine.keys(Request(range(8 * 1100)))
    names = keys.texts()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
        StockWriter(s3_server.url, "mp").write(dict.fromkeys(names[:1050], b"kv") | {names[7]: b""})
    store = open_store(s3_server.url)

    def requests_of(ask, expected):
        proxy.requests.clear()
        assert ask() == expected
        return Counter(proxy.requests)

    present = [at < 1050 and at != 7 for at in range(1100)]
    assert requests_of(lambda: store.contains(names), present) == {"LIST": 2}
    assert requests_of(lambda: sum(1 for _ in store.scan()), 1050) == {"LIST": 2}
    sparse = requests_of(lambda: store.contains(names[1020:1060]), present[1020:1060])
    assert sparse["LIST"] == 1 and sparse["HEAD"] < 10
    other = engine.keys(Request(range(1, 8000)))
    assert requests_of(lambda: lookup(engine, store, [other]), Hit()) == {"HEAD": 5}


def test_emptied_folders_do_not_cut_a_listing_short(s3_server):
    """They fill places in SeaweedFS's page, which then claims to be the last."""
    names = make_engine(chunk_size=8).keys(Request(range(8 * 1050), cache_salt="acme")).texts()
    gone = ["a/gone", "b/gone"]
    StockWriter(s3_server.url, "mp").write(dict.fromkeys(names + gone, b"kv"))
    objects = [{"Key": key} for key in gone]
    s3_server.client.delete_objects(Bucket=s3_server.bucket, Delete={"Objects": objects})
    store = open_store(s3_server.url)
    assert sorted(entry.name for entry, _ in store.scan()) == sorted(names)
    erase(store, salt="acme")
    assert not any(store.contains(names))


@pytest.mark.parametrize(
    "fault", [error(503, "SlowDown"), error(409, "ConditionalRequestConflict")], ids=["503", "409"]
)
def test_a_passing_refusal_is_waited_out(s3_server, moves, proxy, fault):
    store, tries = open_store(s3_server.url), Counter()

    def refusing_every_other_try(request):
        tries[request.command, request.path] += 1
        is_refused = request.command == "PUT" and tries[request.command, request.path] % 2
        return fault if is_refused else request.forward()

    proxy.answer = refusing_every_other_try
    with store.lock():
        assert store.copy(moves) == ["copied"] * 10
    assert [store.get(name) for _, name in moves] == [old.name.encode() for old, _ in moves]


def test_a_copy_that_fails_inside_a_reply_of_200_is_not_counted(s3_server, moves, proxy):
    store, faults = open_store(s3_server.url), [error(200, "InternalError")]
    proxy.answer = lambda request: (
        faults.pop() if faults and moves[0][1] in request.path else request.forward()
    )
    assert store.copy(moves[:1]) == ["copied"]
    assert not faults and store.contains([moves[0][1]]) == [True]


def test_lasting_throttling_is_backed_off_from_and_then_an_error(s3_server, proxy):
    store = open_store(s3_server.url, timeout=2)
    proxy.answer = lambda request: error(503, "SlowDown")
    proxy.requests.clear()
    with pytest.raises(StoreError, match="SlowDown; it stayed throttled") as refusal:
        store.put(legacy_names("mp", cache_salt="acme")[0], b"kv")
    assert 1 < len(proxy.requests) <= 7 and "acme" not in str(refusal.value)


@pytest.mark.parametrize("code", ["SlowDown", "AccessDenied"])
def test_an_object_that_a_batch_did_not_delete_is_noticed(s3_server, moves, proxy, code):
    store, source = open_store(s3_server.url), moves[0][0]
    failure = f"<Error><Key>{source.name.replace('/', '_')}</Key><Code>{code}</Code></Error>"
    faults = [Reply(200, f"<DeleteResult>{failure}</DeleteResult>".encode())]
    proxy.answer = lambda request: faults.pop() if faults else request.forward()
    if code == "SlowDown":
        store.delete([source])
    else:
        with pytest.raises(StoreError, match=code):
            store.delete([source])
    assert store.contains([source.name]) == [code != "SlowDown"]


@pytest.mark.parametrize(
    ("operation", "header"),
    [
        *(("PUT", "If-None-Match"), ("PUT", "If-Match")),
        *(("COPY", "If-None-Match"), ("COPY", "x-amz-copy-source-if-match")),
    ],
)
def test_a_server_that_ignores_a_condition_is_not_migrated(
    s3_server, moves, proxy, operation, header
):
    def ignoring(request):
        is_ignored = request.operation == operation and header in request.headers
        return Reply(200, b"<CopyObjectResult/>") if is_ignored else request.forward()

    proxy.answer = ignoring
    store = open_store(s3_server.url)
    with pytest.raises(StoreError, match=f"ignores {header} on {operation.lower()}"), store.lock():
        store.copy(moves)
    assert not any(store.contains([name for _, name in moves]))


def is_locked(server):
    return ".keyengine/lock" in set(server.keys())


def test_a_lease_is_kept_though_replies_are_lost(s3_server, proxy):
    store, numbers = open_store(s3_server.url), count()

    def losing(request):
        reply = request.forward()
        is_of_lock = request.operation == "PUT" and request.path.endswith("/lock")
        return None if is_of_lock and next(numbers) in (0, 3) else reply

    proxy.answer = losing
    with store.lock() as check:
        time.sleep(2.5)  # longer than the lease
        check()
        with pytest.raises(StoreError, match="another keyengine process"), store.lock():
            pass
    assert not is_locked(s3_server)


HOLD_THEN_WRITE = """
import sys
from keyengine.stores import open_store
store = open_store(sys.argv[1])
with store.lock():
    print("held", flush=True)
    sys.stdin.read()
    store.write_record("late", b"1")
"""


def test_a_holder_that_stalls_past_its_lease_writes_no_more(s3_server):
    store = open_store(s3_server.url)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    holder = subprocess.Popen([sys.executable, "-P", "-c", HOLD_THEN_WRITE, s3_server.url], **pipes)
    try:
        assert holder.stdout.readline() == b"held\n"
        holder.send_signal(signal.SIGSTOP)
        time.sleep(0.2)  # for a renewal that is under way
        with store.lock() as check:
            holder.send_signal(signal.SIGCONT)
            assert b"another process took it" in holder.communicate(timeout=60)[1]
            check()
            assert is_locked(s3_server) and store.record_names() == []
    finally:
        holder.kill()


def test_an_outage_is_an_error_not_a_miss(s3_server, proxy):
    with pytest.raises(StoreError, match="NoSuchBucket"):
        open_store("s3://no-such-bucket")
    store, names = open_store(s3_server.url), legacy_names("mp", cache_salt="acme")
    for fault, cause in (
        (Reply(404), "HeadBucket"),
        (Reply(403), "ListBucket"),
        (None, "no answer"),
    ):
        proxy.answer = lambda request, fault=fault: fault
        with pytest.raises(StoreError, match=cause) as refusal:
            store.contains(names)
        assert "acme" not in str(refusal.value)


def test_wrong_credentials_are_named_and_not_shown(s3_server):
    wrong = {"AWS_SECRET_ACCESS_KEY": "huntertwo"}
    said = run_cli("store", "--store", s3_server.url, env=wrong, status=2).stderr
    assert "check the credentials" in said and "huntertwo" not in said


def test_with_no_fixture_a_test_reaches_no_server():
    with pytest.raises(StoreError, match=r"no answer from http://127\.0\.0\.1:"):
        open_store("s3://bucket")


def test_erasing_removes_what_versioning_kept(s3_server):
    client, bucket = s3_server.client, {"Bucket": "versioned"}
    client.create_bucket(**bucket)
    client.put_bucket_versioning(**bucket, VersioningConfiguration={"Status": "Enabled"})
    store = open_store("s3://versioned")
    erased, kept = (names_of(Request(P, cache_salt=salt))[0] for salt in ("acme", "zeta"))
    for name in (erased, erased, kept):
        store.put(name, b"kv")
    assert erase(store, salt="acme").entries == 1
    history = client.list_object_versions(**bucket, Prefix="ke2.")
    left = [*history["Versions"], *history.get("DeleteMarkers", ())]
    assert [each["Key"] for each in left] == [kept]


def test_the_commands_answer_from_a_bucket(s3_server, tmp_path):
    config = write_config(tmp_path / "config.toml", BASE | {"chunk_size": 8})
    for name in names_of()[:6]:
        s3_server.write(name, b"kv")
    logs = [write_log(tmp_path / f"{size}.jsonl", [{"tokens": P[:size]}]) for size in (80, 16)]
    where = ["--config", config, "--store", s3_server.url]
    answers = run_cli("lookup", *where, "--log", logs[0], "--log", logs[1], "--json").stdout
    assert sorted(answer["hit_tokens"] for answer in json_lines(answers)) == [16, 48]
    [holding] = json.loads(run_cli("store", *where[2:], "--json").stdout)["holdings"]
    assert holding["entries"] == 6
    endpoint = "tcp://127.0.0.1:*"
    serve = command("serve", *where, "--bind", endpoint, "--store-timeout", 30)
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            endpoint = server.stderr.readline().split()[-1]
            with wire.Client(make_engine(chunk_size=8), endpoint, timeout=30) as client:
                assert client.lookup(Request(P)) == Hit(48, 6, 2)
        finally:
            server.terminate()
            server.communicate(timeout=60)
    assert server.returncode == 0
