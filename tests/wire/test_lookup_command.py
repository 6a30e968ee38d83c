import pytest

from keyengine import Request
from support import json_lines, run_cli, write_config, write_log
from wire.kit import PROMPT, SALT, SMALL, fill


@pytest.fixture
def log(tmp_path, engine, store):
    fill(engine, store, engine.keys(Request(PROMPT, cache_salt=SALT)), 3)
    records = [
        {"request_id": "salted", "tokens": PROMPT, "cache_salt": SALT},
        {"request_id": "adapter", "tokens": PROMPT, "cache_salt": SALT, "lora": "sql"},
        {"request_id": "plain", "tokens": PROMPT},
    ]
    return write_log(tmp_path / "log.jsonl", records)


@pytest.mark.parametrize("bind", [None, "tcp://127.0.0.1:*"])
def test_a_server_prints_what_its_store_does(serve, store, log, bind):
    service = serve(bind=bind)
    for flags in ([], ["--json"]):
        direct, served = (
            run_cli("lookup", log, "--config", service.config, "--store", url, *flags).stdout
            for url in (store.url, service.endpoint)
        )
        assert served == direct
    assert [line["hit_tokens"] for line in json_lines(served)] == [12, 0, 0]


def test_a_refused_request_exits_1_and_the_others_are_answered(serve, log, tmp_path):
    service = serve(settings=SMALL | {"producers": ["cache_salt"]})
    config = write_config(tmp_path / "client.toml", SMALL)
    done = run_cli(
        "lookup", log, "--config", config, "--store", service.endpoint, "--json", status=1
    )
    salted, adapter, plain = json_lines(done.stdout)
    assert (salted["hit_tokens"], plain["hit_tokens"]) == (12, 0)
    assert "the server lacks the producer 'lora'" in adapter["error"]
    assert SALT not in done.stdout + done.stderr + service.log


def test_another_config_or_no_server_exits_2(serve, store, log):
    service = serve()
    call = ["lookup", log, "--config", service.config, "--json", "--store"]
    done = run_cli(*call, service.endpoint, "--chunk-size", 8, status=2)
    assert "chunk_size is 8 on the client and 4 on the server" in done.stderr and not done.stdout
    service.stop()
    done = run_cli(*call, service.endpoint, "--timeout", 1, status=2)
    assert "keyengine serve" in done.stderr and not done.stdout
    assert "server's endpoint" in run_cli(*call, store.url, "--insecure", status=2).stderr
