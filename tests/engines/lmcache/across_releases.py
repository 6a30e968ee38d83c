"""LMCache's releases side by side. `make test-lmcache-across` installs them, and runs this."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from engines.lmcache.installs import claim_release, environment_of
from engines.lmcache.mp_server import MPServer
from keyengine.adapters.lmcache.versions import SUPPORTED, TESTED

pytestmark = pytest.mark.timeout(900)
RELEASES = [release.name for release in TESTED]
CHUNK = 32


def run_as(release, function, *arguments, in_front=()):
    """Calls a function of this module in a process that has that release."""
    script = f"import {__name__} as m, json; print(json.dumps(m.{function.__name__}(*{arguments})))"
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=environment_of(release, *in_front),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def servers(tmp_path_factory, request):
    started = {}
    for release in RELEASES:
        folder = tmp_path_factory.mktemp(release) / "store"
        flags = ["--separate-object-groups"]
        server = MPServer(folder, CHUNK, 0.05, "auto", flags, env=environment_of(release))
        request.addfinalizer(server.stop)
        started[release] = server
    return started


def store_in_every_way(port, mp_folder, folder):
    """Returns the digests of the files, by their names."""
    from engines.lmcache.hybrid_rig import HybridEngine
    from engines.lmcache.rig import Engine, prompt
    from support import wait_until

    mp = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
    mapped = mp | {"lmcache.mp.mp_transfer_mode": "lmcache_driven"}
    grouped = mapped | {"keyengine.separate_object_groups": True}
    local = {"lmcache.remote_url": f"fs://127.0.0.1:0{folder}"}
    local["lmcache.pre_caching_hash_algorithm"] = "sha256_cbor"
    starts = [
        lambda more: Engine("mp", mp | more),
        lambda more: HybridEngine(("all",), "mp", mapped | more),
        # A window that is shorter than a chunk would leave bytes of its object unwritten.
        lambda more: HybridEngine((32, 48, "all"), "mp", grouped | more),
        lambda more: Engine("inprocess", local | more),
        lambda more: Engine("inprocess", local | more | {"lmcache.use_layerwise": True}),
    ]
    files = {}
    for start in starts:
        for phase in ("native", "legacy"):
            with start({"keyengine.config": {"phase": phase}}) as engine:
                request = prompt(70)
                engine.run(request)
                engine.flush()
                keys = engine.connector.adapter.engine
                count = len(files) + len(keys.stored_names(keys.keys(request), all_shards=True))
                wait_until(lambda: len(_files(mp_folder, folder)) >= count, "the files")  # noqa: B023
                files = _files(mp_folder, folder)
    return {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files.items()}


def _files(*folders):
    return {
        file.name: file
        for folder in folders
        for file in Path(folder).glob("*.data")
        if "keyengine-probe" not in file.name
    }


def test_the_releases_store_the_same_bytes_under_the_same_names(servers, tmp_path):
    stored = {
        release: run_as(
            release, store_in_every_way, server.port, str(server.folder), str(tmp_path / release)
        )
        for release, server in servers.items()
    }
    assert len(set(stored[SUPPORTED].values())) == len(stored[SUPPORTED]) == 32
    assert stored == dict.fromkeys(RELEASES, stored[SUPPORTED])


def start_on(*ports):
    """For each server, the hit of a second request, or why the engine did not start."""
    from engines.lmcache.rig import Engine, check, prompt
    from keyengine import ConfigError

    def outcome(port):
        options = {"lmcache.mp.server_urls": f"127.0.0.1:{port}", "lmcache.mp.mq_timeout": 20}
        try:
            with Engine("mp", options) as engine:
                request = prompt(70, cache_salt=f"{port}")
                engine.run(request)
                return check(engine, Engine(), request)
        except ConfigError as error:
            return error.reason

    return list(map(outcome, ports))


def test_a_server_with_another_wire_stops_the_start_and_serves_on(servers):
    ports = [server.port for server in servers.values()]
    outcomes = {release: run_as(release, start_on, *ports) for release in reversed(RELEASES)}
    refused = "lmcache_version"
    assert outcomes == {
        "0.5.5": [64, 64, refused],
        "0.5.6": [64, 64, refused],
        "0.5.7": [refused, refused, 64],
    }


def what_a_trial_lacks():
    from keyengine import ConfigError
    from keyengine.adapters import lmcache
    from keyengine.adapters.lmcache import trials
    from keyengine.adapters.lmcache.uses import Part

    with pytest.raises(ConfigError) as refusal:
        lmcache.KeyEngineConnector  # noqa: B018
    return [str(refusal.value), *trials.faults(Part.MP)]


def test_the_check_of_a_trial_would_have_caught_the_changes_of_0_5_7(tmp_path):
    claim = claim_release(tmp_path, "0.5.8")
    faults = "\n".join(run_as("0.5.6", what_a_trial_lacks, in_front=[claim]))
    assert "lmcache.inprocess.v1.token_database cannot be imported" in faults
    assert "LoadStoreOp takes (token_ids," in faults
    assert "unexpected keyword argument 'required_chunk_alignment'" in faults
