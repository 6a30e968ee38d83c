"""The connector in examples/, under the same Scheduler as the shipped ones."""

from engines.lmcache.rig import Engine, check, prompt, same, text
from support import ROOT


def test_it_hits_misses_and_survives_preemption_and_eviction(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/vllm_connector")
    names = {
        "kv_connector": "DirectoryConnector",
        "kv_connector_module_path": "directory_connector",
    }
    before, after, cold = text(20), text(10), Engine()
    red, blue = (prompt(before, (colour, 60), after) for colour in ("red", "blue"))
    with Engine("example", {"store": str(tmp_path)}, transfer=names, blocks=16) as engine:
        asked = [red, blue, red, red.replace(cache_salt="acme")]
        assert [check(engine, cold, request) for request in asked] == [0, 16, 80, 0]
        built = [engine.add(request, max_tokens=60) for request in (red, blue)]
        engine.drain()
        assert built[1].num_preemptions
        for request, plain in zip(built, (red, blue), strict=True):
            same(engine.result(request), cold.run(plain, max_tokens=60))
        engine.before_worker = lambda step: (
            step.kv_connector_metadata.loads
            and [entry.unlink() for entry in tmp_path.rglob("ke2.*")]
        )
        check(engine, cold, red)
        engine.before_worker = None
        assert check(engine, cold, red) == 80
