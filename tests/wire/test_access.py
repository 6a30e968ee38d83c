"""Who can reach a server. Addresses beyond loopback meet only the policy, never a socket."""

import os
import stat

import pytest
import zmq

from keyengine import ConfigError, Request
from keyengine.wire import Client, UnavailableError, curve
from keyengine.wire.endpoints import check_endpoint, default_endpoint
from support import json_lines, run_cli, write_config, write_log
from wire.kit import PROMPT, SMALL, fill

PLAIN = Request(PROMPT)
BEYOND_LOOPBACK = [
    "tcp://*:5555",
    "tcp://0.0.0.0:5555",
    "tcp://[::]:5555",
    "tcp://192.0.2.1:5555",
    "tcp://eth0:5555",
    "tcp://127.0.0.1.example:5555",
]


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("endpoint", BEYOND_LOOPBACK)
def test_tcp_beyond_loopback_needs_curve_or_the_flag(endpoint):
    with pytest.raises(ConfigError, match="beyond loopback"):
        check_endpoint(endpoint, has_curve=False, insecure=False)
    assert check_endpoint(endpoint, has_curve=True, insecure=False) == endpoint
    assert check_endpoint(endpoint, has_curve=False, insecure=True) == endpoint


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.0.1", "[::1]", "localhost"])
def test_loopback_needs_neither(host):
    checked = check_endpoint(f"tcp://{host}:5555", has_curve=False, insecure=False)
    assert checked == f"tcp://{host.replace('localhost', '127.0.0.1')}:5555"


@pytest.mark.parametrize(
    "endpoint",
    [
        *("", "ipc://", "ipc://@abstract", "ipc://*", "ipc://a\0b", "ipc://" + "x" * 200),
        *("tcp://127.0.0.1", "tcp://127.0.0.1:65536", "tcp://127.0.0.1:1;192.0.2.1:1"),
        *("udp://127.0.0.1:1", None),
    ],
)
def test_a_malformed_or_ownerless_endpoint_is_refused(endpoint):
    with pytest.raises(ConfigError):
        check_endpoint(endpoint, has_curve=True, insecure=True)


def test_serve_and_the_client_apply_the_policy(engine, tmp_path):
    # With no store and no call, a broken policy still could not lead to a socket.
    flags = ["--config", write_config(tmp_path / "c.toml", SMALL), "--store", tmp_path / "none"]
    done = run_cli("serve", *flags, "--bind", BEYOND_LOOPBACK[1], status=2)
    assert "beyond loopback" in done.stderr
    with pytest.raises(ConfigError, match="beyond loopback"):
        Client(engine, BEYOND_LOOPBACK[3])


def test_the_default_endpoint_is_a_socket_for_its_owner_alone(
    serve, engine, short_path, monkeypatch
):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(short_path))
    path = serve(bind="").endpoint.removeprefix("ipc://")
    assert path.startswith(str(short_path))
    assert (mode(path), mode(os.path.dirname(path))) == (0o600, 0o700)
    with Client(engine, timeout=30) as client:
        assert client.hello().phase == "native"
    os.chmod(os.path.dirname(path), 0o777)
    with pytest.raises(ConfigError, match="only this user"):
        default_endpoint()


def test_a_server_replaces_neither_a_live_socket_nor_a_file(serve, engine, store):
    first = serve()
    for endpoint in (first.endpoint, f"ipc://{first.config}"):
        flags = ["--config", first.config, "--store", store.url, "--bind", endpoint]
        assert "already in use" in run_cli("serve", *flags, status=2).stderr
    assert first.config.is_file() and mode(first.endpoint.removeprefix("ipc://")) == 0o600
    with Client(engine, first.endpoint, timeout=30) as client:
        assert client.hello().phase == "native"


def test_keygen_keeps_the_secret_private_and_replaces_nothing(tmp_path):
    done = run_cli("keygen", "router", cwd=tmp_path)
    secret_file = tmp_path / "router.key_secret"
    pair = curve.read_pair(secret_file)
    assert (
        pair.public == zmq.curve_public(pair.secret) == curve.read_public(tmp_path / "router.key")
    )
    assert mode(secret_file) == 0o600
    assert pair.secret.decode() not in done.stdout + repr(pair)
    assert pair.secret not in (tmp_path / "router.key").read_bytes()
    (tmp_path / "router.key").unlink()
    assert "File exists" in run_cli("keygen", "router", cwd=tmp_path, status=2).stderr
    assert curve.read_pair(secret_file) == pair and os.listdir(tmp_path) == [secret_file.name]


def test_any_key_reads_back(tmp_path):
    """Z85 has "#" and "=", which mean something in a certificate."""
    for number in range(100):
        public, secret = curve.write_keys(tmp_path / str(number))
        assert curve.read_pair(secret).public == curve.read_public(public)


def test_a_wrong_key_file_is_named(tmp_path):
    public, secret = curve.write_keys(tmp_path / "a")
    other = curve.read_public(curve.write_keys(tmp_path / "b")[0])
    (tmp_path / "mixed").write_bytes(secret.read_bytes().replace(curve.read_public(public), other))
    (tmp_path / "short").write_text('public-key = "abcde"')
    for name, said in [
        ("a.key", "no secret key"),
        ("mixed", "not a pair"),
        ("short", "not a CURVE key file"),
        ("none", "no key file"),
    ]:
        with pytest.raises(ConfigError, match=said):
            curve.read_pair(tmp_path / name)


def test_curve_lets_in_only_the_allowed_clients(serve, engine, store, tmp_path):
    fill(engine, store, engine.keys(PLAIN))
    (tmp_path / "allowed").mkdir()
    server, friend, stranger = (
        curve.write_keys(tmp_path / name) for name in ("server", "allowed/friend", "stranger")
    )
    flags = ["--key", server[1], "--allow-client", tmp_path / "allowed"]
    service = serve(*flags, bind="tcp://127.0.0.1:*")

    def ask(timeout=30, **options):
        with Client(engine, service.endpoint, timeout=timeout, **options) as client:
            return client.lookup(PLAIN).tokens, client.stats()

    with pytest.raises(ConfigError, match="denied access"):
        ask(key=stranger[1], server_key=server[0], outage_is_miss=True)
    for options in ({}, {"key": friend[1], "server_key": stranger[0]}):
        with pytest.raises((ConfigError, UnavailableError), match="CURVE keys"):
            ask(timeout=2, **options)
    tokens, stats = ask(key=friend[1], server_key=server[0])
    assert (tokens, stats.calls, stats.refusals) == (16, {"lookup": 1}, {"denied": 1})

    log = write_log(tmp_path / "log.jsonl", [{"tokens": PROMPT}])
    call = ["lookup", log, "--config", service.config, "--store", service.endpoint, "--json"]
    done = run_cli(*call, "--key", friend[1], "--server-key", server[0])
    assert json_lines(done.stdout)[0]["hit_tokens"] == 16
    run_cli(*call, "--key", stranger[1], "--server-key", server[0], status=2)
    service.stop()


def test_curve_without_a_list_of_clients_does_not_start(store, short_path):
    public, secret = curve.write_keys(short_path / "server")
    config = write_config(short_path / "c.toml", SMALL)
    start = ["serve", "--config", config, "--store", store.url, "--bind", f"ipc://{short_path}/s"]
    for flags in (
        ["--key", secret],
        ["--allow-client", public],
        ["--key", secret, "--allow-client", store.url],
    ):
        assert "--allow-client" in run_cli(*start, *flags, status=2).stderr
