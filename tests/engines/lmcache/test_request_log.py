# ruff: noqa: F401, F811 (fixtures are imported by name)
"""The request log under vLLM's real scheduler."""

import json
import os

import pytest

from engines.lmcache.fixtures import folder, start
from engines.lmcache.rig import prompt
from engines.vllm.builders import build_request, lora_request, write_adapter
from keyengine import ConfigError, Media
from keyengine.adapters.vllm.followed import FollowedRequest
from keyengine.logs import Outcome, engine_log, read_log
from logs.kit import gaps_in, read, read_all
from support import run_cli, wait_until


@pytest.fixture
def path():
    return "inprocess"


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs/requests.jsonl"


def test_records_say_what_happened_across_a_rotation_and_new_weights(start, log):
    engine = start({"keyengine.request_log": str(log)})
    adapter = engine.connector.adapter
    first_weights = adapter.engine
    plain = engine.add(prompt(70), max_tokens=3)
    engine.drain()
    wait_until(lambda: log.stat().st_size, "the first record")
    log.rename(f"{log}.1")
    adapter.set_weight_version("2")
    engine.run(prompt(70).replace(mm=[Media("uuid:1", 40, 8)]))
    source = build_request(prompt(70))
    followed = FollowedRequest(source, adapter.shared)
    followed.count_hit(2, 32)
    source.num_preemptions = 1
    followed.count_hit(2, 64)
    followed.finish()
    followed.finish()
    engine.add(prompt(70), max_tokens=50)
    engine.step()
    adapter.close()
    first, refused, loaded, gap = read_all(log.parent, edges=True)
    assert first.request.tokens.tolist() == list(plain.all_token_ids)
    assert (first.namespace, first.layout) == (
        first_weights.namespace_id,
        first_weights.scope.layout,
    )
    assert refused.namespace == adapter.engine.namespace_id != first.namespace
    outcomes = [first.outcome, refused.outcome, loaded.outcome]
    assert outcomes == [Outcome(), Outcome(bypass_reason="untrusted_uuid"), Outcome(32, 2)]
    assert first.started < first.timestamp <= refused.started
    assert (gap.gap, gap.dropped, adapter.shared.log.dropped) == ("unfinished", 1, 1)


def test_the_scheduler_goes_on_while_the_disk_hangs(start, log, monkeypatch):
    """A pipe that nobody reads takes a few pages, and then no write returns."""
    monkeypatch.setattr(engine_log, "QUEUE_BYTES", 10_000)
    os.mkfifo(log)
    with open(os.open(log, os.O_RDWR), "wb", buffering=0) as filler:
        os.set_blocking(filler.fileno(), False)
        while filler.write(b"\n" * 4096):
            pass
        pipe = log.open("rb")
    engine = start({"keyengine.request_log": str(log)})
    results = [engine.run(prompt(10)) for _ in range(40)]
    writer = engine.connector.adapter.shared.log
    assert all(result.output for result in results) and writer.dropped >= 20
    monkeypatch.setattr(engine_log, "CLOSE_SECONDS", 0)
    engine.connector.adapter.close()
    with pipe:
        entries = read(pipe.read())
    assert gaps_in(entries) == [("queue_full", writer.dropped)]
    assert len(entries) - 1 + writer.dropped == 40


def test_the_size_cap(start, log):
    engine = start({"keyengine.request_log": str(log), "keyengine.request_log_max_bytes": 2000})
    engine.run_all([prompt(70) for _ in range(9)])
    engine.connector.adapter.close()
    entries = list(read_log(log))
    kept = sum(entry.known is not None for entry in entries)
    assert 0 < kept < 4 and {entry.gap for entry in entries} == {None, "size_cap"}
    assert sum(entry.dropped for entry in entries) == 9 - kept


def test_a_log_of_keys_audits_as_the_whole_one_does(start, tmp_path):
    lora = lora_request("secret-lora", write_adapter(tmp_path / "a", "a"))
    asked = prompt(10, ("a", 60), tags={"team": "secret"})
    config = tmp_path / "keyengine.toml"
    audits = {}
    for keys_only in (False, True):
        log = tmp_path / f"{keys_only}.jsonl"
        options = {"request_log": log, "request_log_keys_only": keys_only, "write_config": config}
        engine = start({f"keyengine.{name}": value for name, value in options.items()})
        engine.run(asked)
        engine.run(asked, lora=lora)
        engine.run(asked.replace(cache_salt="secret-salt"))
        engine.connector.adapter.close()
        assert (b"secret" in log.read_bytes()) != keys_only
        report = json.loads(run_cli("audit", log, "--config", config, "--json").stdout)
        audits[keys_only] = [(each["hits"], each["wrong_hits"]) for each in report["schemas"]]
    assert audits[True] == audits[False]
    keys = engine.connector.adapter.engine
    first, *others = [entry.keyed for entry in read_log(log)]
    assert first.keys(keys) == keys.keys(asked)
    assert [each.lost for each in others] == ["lora", "cache_salt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keyengine.request_log_keys_only": True}, "set keyengine.request_log"),
        ({"keyengine.request_log_max_bytes": "1 GB"}, "request_log_max_bytes"),
    ],
)
def test_a_bad_option_stops_the_start(start, options, message):
    with pytest.raises(ConfigError, match=message):
        start(options)
