# ruff: noqa: F401, F811 (fixtures are imported by name)
"""From the scheduler, over vLLM's wire, through its real loggers, to the text of /metrics."""

import pytest
from prometheus_client import REGISTRY
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.loggers import LoggingStatLogger, PrometheusStatLogger
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from engines.lmcache.fixtures import cold, folder, mp_server, path, start, wait_for_store
from engines.lmcache.rig import Engine, check, prompt, text
from engines.lmcache.test_failed_loads import NO_MEMORY, evict, stored
from engines.lmcache.test_migration import hit
from engines.vllm.builders import lora_request, write_adapter
from keyengine import Request


class Frontend:
    """What the API server does with each step's statistics."""

    def __init__(self, engine):
        config = engine.config
        self._labels = {"model_name": config.model_config.served_model_name, "engine": "0"}
        self.console = LoggingStatLogger(config)
        self._loggers = [self.console, PrometheusStatLogger(config)]
        _turn_statistics_on(engine.scheduler)
        update = engine.scheduler.update_from_output
        engine.scheduler.update_from_output = lambda *step: self._receive(update(*step))

    def _receive(self, outputs):
        for output in outputs.values():
            sent = EngineCoreOutputs(scheduler_stats=output.scheduler_stats)
            received = MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(sent))
            for logger in self._loggers:
                logger.record(received.scheduler_stats, None)
        return outputs

    def value(self, name, **labels):
        return REGISTRY.get_sample_value(f"keyengine_{name}", self._labels | labels)

    def hit_tokens(self):
        return {schema: self.value("hit_tokens_total", schema=str(schema)) for schema in (1, 2)}


def _turn_statistics_on(scheduler):
    for owner in (scheduler, scheduler.kv_cache_manager):
        owner.log_stats = owner.collect_stats = True  # releases differ in the name
    scheduler.kv_cache_manager.prefix_cache_stats = PrefixCacheStats()


def test_the_legacy_counter_stops_growing_once_dual_has_drained_a_prefix(start, cold):
    old = prompt(100)
    hit(start(stock=True), cold, old)
    namespace = start().connector.adapter.engine.namespace_id
    dual = start(config={"phase": "dual", "legacy": {"clean_for": namespace}})
    frontend = Frontend(dual)
    assert frontend.hit_tokens() == {1: 0, 2: 0}
    assert hit(dual, cold, old) == 96
    assert frontend.hit_tokens() == {1: 96, 2: 0}
    assert [hit(dual, cold, old) for _ in range(2)] == [96, 96]
    assert frontend.hit_tokens() == {1: 96, 2: 192}
    assert frontend.value("info", phase="dual", namespace=namespace) == 1
    assert frontend.value("lookup_seconds_count") == 3
    assert frontend.value("lookup_seconds_sum") > 0


def test_bypasses_are_counted_by_reason_and_reach_the_periodic_line(start, tmp_path):
    lora = lora_request("a", write_adapter(tmp_path / "a", "a"))
    engine = start(config={"phase": "legacy"})
    frontend = Frontend(engine)
    for _ in range(2):
        engine.run(prompt(70), lora=lora)
    engine.run(prompt(70, request_configs={"lmcache.unheard_of": 1}))
    assert frontend.value("bypasses_total", reason="legacy_lora") == 2
    assert frontend.value("bypasses_total", reason="unlisted_field") == 1
    assert frontend.value("lookup_seconds_count") is None
    lines = []
    frontend.console.kv_connector_logging.log(lambda form, text: lines.append(form % text))
    assert "keyengine bypasses, legacy_lora=2" in lines[0]


def test_a_weight_update_moves_the_namespace(start):
    engine = start()
    frontend = Frontend(engine)
    adapter = engine.connector.adapter
    before = adapter.engine.namespace_id
    engine.run(prompt(40))
    adapter.set_weight_version("step-2")
    engine.run(prompt(40))
    assert frontend.value("info", phase="native", namespace=before) == 0
    assert frontend.value("info", phase="native", namespace=adapter.engine.namespace_id) == 1


@pytest.mark.parametrize(("path", "arrived"), [("inprocess", 32), ("mp", 0)])
def test_only_the_tokens_of_a_failed_load_that_arrived_count(start, cold, folder, path, arrived):
    engine = start(NO_MEMORY if path == "inprocess" else {})
    frontend = Frontend(engine)
    tokens = text(100)
    evict(engine, folder, stored(engine, folder, tokens)[1:])
    assert check(engine, cold, Request(tokens)) == arrived
    assert frontend.hit_tokens() == {1: 0, 2: arrived}


def test_they_arrive_from_inside_a_multi_connector(mp_server, cold):
    ours = {
        "kv_connector": "KeyEngineMPConnector",
        "kv_connector_module_path": "keyengine.adapters.lmcache",
        "kv_role": "kv_both",
        "kv_connector_extra_config": mp_server.options,
    }
    multi = {"kv_connector": "MultiConnector", "kv_connector_module_path": None}
    request = prompt(100)
    with Engine("multi", {"connectors": [ours]}, transfer=multi) as engine:
        frontend = Frontend(engine)
        assert [check(engine, cold, request) for _ in range(2)] == [0, 96]
    assert frontend.hit_tokens() == {1: 0, 2: 96}


@pytest.mark.parametrize("path", ["inprocess"])
def test_requests_that_the_log_drops_are_counted(start, tmp_path):
    log = {"keyengine.request_log": str(tmp_path / "log"), "keyengine.request_log_max_bytes": 1}
    engine = start(log)
    frontend = Frontend(engine)
    engine.run_all([prompt(40), prompt(40)])
    engine.drain(until=lambda: frontend.value("request_log_dropped_total") == 2)


@pytest.mark.parametrize("path", ["inprocess"])
@pytest.mark.parametrize("is_vouched", [False, True])
def test_dual_warns_of_a_request_that_speaks_against_clean_for(start, caplog, is_vouched):
    namespace = start().connector.adapter.engine.namespace_id if is_vouched else "0" * 16
    dual = start(config={"phase": "dual", "legacy": {"clean_for": namespace}})
    dual.run(prompt(40))
    assert "clean_for declares" not in caplog.text
    dual.run(prompt(40, cache_salt="acme"), request_id="chat-7")
    warning = "request chat-7 has identity that a legacy key loses (cache_salt, 1 so far)"
    assert (warning in caplog.text) == is_vouched
