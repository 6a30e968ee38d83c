"""Checks in a whole vLLM engine on a CPU, with real weights. Run it with `make test-checks`."""

import itertools
import statistics
import time
from collections import Counter
from pydoc_data.topics import topics

import pytest
from PIL import Image
from torch import set_num_threads  # vLLM's worker puts a stub in its place

from engines.checks import engine as rig
from engines.lmcache.mp_server import MPServer
from engines.vllm.generate import _QUESTION, LoRARequest
from engines.vllm.whole_engine import LLM, VLM, write_lora

_salts = map(str, itertools.count())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = MPServer(tmp_path_factory.mktemp("mp") / "store", chunk_size=32, memory_gb=0.5)
    yield server
    server.stop()


def texts(engine, count, tokens):
    """Pieces of Python's manual."""
    ids = engine.encode(" ".join(topics["specialnames"].split()))
    assert count * tokens <= len(ids)
    return [{"prompt_token_ids": ids[at * tokens : (at + 1) * tokens]} for at in range(count)]


def cold(engine, prompt, **how):
    [answer] = engine.ask([prompt | {"cache_salt": next(_salts)}], **how)
    assert answer.hit == 0
    return answer


def check_caught(engine, name, prompts):
    """Their entries are wrong. Unchecked that shows, and checked they give a cold run's output."""
    for prompt in prompts:
        expected = cold(engine, prompt)
        [served] = engine.ask([prompt], rate=0, max_tokens=1)
        assert served.hit and served.logprobs != expected.logprobs
        assert engine.ask([prompt]) == [expected]
    print(f"{name}: distances {', '.join(f'{each:.2f}' for each in engine.distances)}")
    assert engine.checker.counts == {"failed": len(prompts)}


class TestText:
    @pytest.fixture(scope="class")
    def engine(self, server):
        engine = rig.CheckingEngine(server, **LLM)
        yield engine
        engine.close()

    @pytest.mark.parametrize("fault", [rig.other_weights, rig.changed_rope, rig.swapped_layers])
    def test_a_fault_is_caught(self, engine, fault):
        engine.rename(fault.__name__)
        prompts = texts(engine, 4, 70)
        with fault(engine.model):
            engine.ask(prompts)
        check_caught(engine, fault.__name__, prompts)

    def test_a_lora_s_kv_is_not_served_to_the_base_model(self, engine, tmp_path):
        engine.rename("lora")
        prompts = texts(engine, 4, 70)
        engine.ask(prompts, lora=LoRARequest(*write_lora(tmp_path / "a", 1)))
        check_caught(engine, "lora", prompts)

    def test_1000_honest_hits_raise_no_alarm(self, engine):
        engine.rename("honest")
        prompts = texts(engine, 50, 65)
        # How many rounds have each: the requests in a batch, the tokens in a step, and the threads.
        ways = {(1, 1024, 1): 1, (5, 7, 1): 1, (10, 200, 2): 2, (25, 100, 1): 6, (50, 1024, 1): 10}

        def ask(some, batch, step, threads):
            set_num_threads(threads)
            engine.scheduler.max_num_scheduled_tokens = step
            for at in range(0, len(some), batch):
                engine.ask(some[at : at + batch], max_tokens=1)

        for number, way in enumerate(ways):
            ask(prompts[number :: len(ways)], *way)
        for way in Counter(ways).elements():
            ask(prompts, *way)
        found = sorted(engine.distances)
        print(f"honest: median {found[500]:.2g}, 99% {found[990]:.2g}, worst {found[-1]:.2g}")
        assert engine.checker.counts == {"passed": 1000}

    def test_the_cost_of_each_rate(self, engine):
        engine.rename("cost")
        prompts = texts(engine, 10, 129)
        engine.checker._random.seed(0)
        rounds = {"cold": [], 0: [], 0.01: [], 1: []}
        engine.ask(prompts, max_tokens=1)
        for rate in [0, 0.01] * 40 + [1] * 8 + ["cold"]:
            salt = {"cache_salt": next(_salts)} if rate == "cold" else {}
            began = time.process_time()
            answers = engine.ask(
                [prompt | salt for prompt in prompts], rate=0 if salt else rate, max_tokens=1
            )
            computed = [129 - answer.hit for answer in answers]
            rounds[rate].append((statistics.mean(computed), (time.process_time() - began) * 100))
        tokens = {}
        for rate, measured in rounds.items():
            tokens[rate], milliseconds = map(statistics.mean, zip(*measured, strict=True))
            print(f"rate {rate}: {tokens[rate]:.2f} tokens and {milliseconds:.1f} ms a request")
        assert 1 == tokens[0] < tokens[0.01] < tokens[1] < tokens["cold"]
        assert engine.checker.counts.keys() == {"passed"}


class TestImages:
    def test_another_image_is_caught_and_the_same_one_passes(self, server):
        engine = rig.CheckingEngine(server, **VLM)

        def asking(colour, salt):
            image = Image.new("RGB", (64, 64), colour)
            return {"prompt": _QUESTION, "multi_modal_data": {"image": image}, "cache_salt": salt}

        try:
            salts = ["a", "b", "c", "d"]
            for _ in range(2):
                engine.ask([asking("red", salt) for salt in salts])
            assert engine.checker.counts == {"passed": len(salts)}
            engine.checker.counts.clear()
            engine.distances.clear()
            check_caught(engine, "image", [asking("blue", salt) for salt in salts])
        finally:
            engine.close()
