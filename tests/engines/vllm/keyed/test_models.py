"""`KeyedScheduler` under models whose cache is not one plain group. No KV is computed here."""

import pytest
import torch
from vllm.config import ParallelConfig, PoolerConfig, SpeculativeConfig
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from engines.lmcache import releases
from engines.lmcache.rig import prompt, text
from engines.vllm.builders import LLM, RELEASE, build_config, build_request
from engines.vllm.configs import DEEPSEEK, write_model
from engines.vllm.keyed.harness import KEYED, NO_CONNECTOR, digests
from keyengine import ConfigError, Request
from keyengine.adapters.vllm.scheduler import KeyedScheduler

OUTPUT = 77


def attention(name, block_size, window=None):
    return releases.one_kv_group([name], 0, block_size, 16, window).kv_cache_groups[0]


def state(name, block_size):
    shape = {"block_size": block_size, "shapes": ((4, 4),), "dtypes": (torch.bfloat16,)}
    if RELEASE < (0, 35):
        spec = interface.MambaSpec(**shape, mamba_cache_mode="align")
        return interface.KVCacheGroupSpec([name], spec)
    spec = interface.MambaSpec(**shape)
    layer = managers.MambaManager.layer_config(spec, enable_prefix_caching=True)
    return interface.KVCacheGroup.from_layers({name: layer})


def configure(model=LLM, is_keyed=True, transfer=NO_CONNECTOR, cache=None, **how):
    scheduler = {"scheduler_cls": KEYED} if is_keyed else {}
    cache = {"enable_prefix_caching": True} | (cache or {})
    return build_config(model, transfer=transfer, cache=cache, scheduler=scheduler, **how)


class Driver:
    """Makes a scheduler as vLLM's core does, and answers each step with one token."""

    def __init__(self, config, groups=None):
        config.cache_config.num_gpu_blocks = 256
        caches = interface.KVCacheConfig(256, [], groups or [attention("layer", 16)])
        sizes = [16]
        if RELEASE >= (0, 20):
            sizes = kv_cache_utils.resolve_kv_cache_block_sizes(caches, config)
        lookahead = [config.num_hash_lookahead_tokens] if RELEASE >= (0, 33) else []
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(sizes[-1], sha256, *lookahead)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config, caches, StructuredOutputManager(config), *sizes
        )

    def hit(self, request, **how):
        built = build_request(request, block_hasher=self._hasher, **how)
        self.scheduler.add_request(built)
        self.last = self.scheduler.requests[built.request_id]
        hits = []
        while self.last.status in (RequestStatus.WAITING, RequestStatus.RUNNING):
            plan = self.scheduler.schedule()
            hits += [new.num_computed_tokens for new in plan.scheduled_new_reqs]
            sampled = [OUTPUT] * (self.last.num_computed_tokens >= self.last.num_tokens)
            output = releases.runner_output([built.request_id], [sampled])
            self.scheduler.update_from_output(plan, output)
        return hits[0]


HYBRIDS = {
    "window": lambda: [attention("a", 16), attention("b", 16, window=32)],
    "state": lambda: [attention("a", 16), state("b", 16)],
}
if RELEASE >= (0, 20):
    HYBRIDS["two block sizes"] = lambda: [attention("a", 16), attention("b", 32, window=64)]


@pytest.mark.parametrize("groups", HYBRIDS.values(), ids=HYBRIDS)
def test_hybrid_groups_hit_as_under_stock_and_miss_under_another_tag(groups):
    configs = [configure(is_keyed=each) for each in (True, False)]
    for config in configs if RELEASE < (0, 35) else ():
        config.cache_config.mamba_cache_mode = "align"
    ours, control = (Driver(config, groups()) for config in configs)
    asked = prompt(97)
    later = [asked, asked, Request([*asked.tokens[:70], *text(30)]), asked.replace(cache_salt="b")]
    hits = [ours.hit(request, max_tokens=20) for request in later]
    assert hits == [control.hit(request, max_tokens=20) for request in later]
    assert hits[1] == 96
    tagged = asked.replace(tags={"user": "b"})
    assert (ours.hit(tagged), control.hit(tagged)) == (0, 96)
    assert ours.last.block_hashes == digests(ours, tagged)


@pytest.fixture
def drafting(tmp_path):
    """Gives schedulers for a model whose drafter reads one token ahead."""
    model = write_model(tmp_path, DEEPSEEK)

    def make(is_keyed=True):
        speculation = SpeculativeConfig(
            target_model_config=build_config(model).model_config,
            target_parallel_config=ParallelConfig(),
            method="mtp",
            num_speculative_tokens=1,
        )
        parts = {"speculative_config": speculation}
        return Driver(configure(model, is_keyed, parts=parts, skip_tokenizer_init=True))

    return make


def test_a_drafter_s_block_is_hit_only_with_the_token_after_it(drafting):
    ours, control = drafting(), drafting(False)
    tokens = list(range(100, 170))
    later = [tokens, [*tokens[:49], 5, 5], [*tokens[:48], 5, 5], tokens[:64]]
    hits = [ours.hit(Request(each), max_tokens=20) for each in later]
    assert hits == [control.hit(Request(each), max_tokens=20) for each in later]
    assert hits[2] == 32
    assert len(ours.last.block_hashes) == len(control.last.block_hashes)
    assert ours.last.block_hashes == digests(ours, Request(list(ours.last.all_token_ids)))


@pytest.mark.parametrize("first_of_part", [OUTPUT, 5], ids=["same token", "other token"])
def test_a_streamed_part_that_replaces_the_token_after_a_block(drafting, first_of_part):
    ours = drafting()
    how = {"resumable": True, "request_id": "stream"}
    ours.hit(Request(range(100, 132)), **how)
    ours.hit(Request([first_of_part, *range(200, 240)]), **how)
    whole = Request(list(ours.last.all_token_ids))
    named = set(ours.last.block_hashes) & set(digests(ours, whole))
    # Earlier releases make no hash that holds the next token.
    is_stale = first_of_part != OUTPUT and RELEASE >= (0, 33)
    assert len(named) == (1 if is_stale else 4)


def test_with_nothing_to_name_it_is_vllm_s_own_scheduler():
    config = configure(cache={"enable_prefix_caching": False})
    assert type(Driver(config).scheduler) is Scheduler


@pytest.mark.parametrize("is_async", [False, True])
def test_another_scheduler_class_can_be_keyed_by_inheritance(is_async):
    class Counting(Scheduler):
        steps = 0

        def schedule(self, *args):
            self.steps += 1
            return super().schedule(*args)

    config, asked = configure(), prompt(40)
    config.scheduler_config.scheduler_cls = type("Both", (KeyedScheduler, Counting), {})
    config.scheduler_config.async_scheduling = is_async
    ours = Driver(config)
    assert [ours.hit(asked), ours.hit(asked)] == [0, 32] and ours.scheduler.steps == 2
    assert ours.last.block_hashes == digests(ours, asked)
    config.cache_config.enable_prefix_caching = False
    with pytest.raises(ConfigError, match="Both is a KeyedScheduler"):
        Driver(config)


def test_a_model_that_cannot_be_keyed_keeps_its_own_scheduler_or_is_refused(caplog):
    pooling = {"runner": "pooling", "convert": "embed"}
    pooling["pooler_config"] = PoolerConfig(seq_pooling_type="MEAN")
    assert not isinstance(Driver(configure(**pooling)).scheduler, KeyedScheduler)
    assert "vLLM's own scheduler and block hashes stay in use" in caplog.text
    with pytest.raises(ConfigError, match="every token"):
        Driver(configure(transfer={}, **pooling))


@pytest.mark.skipif(RELEASE < (0, 32), reason="this release serves no diffusion model")
@pytest.mark.parametrize("is_async", [False, True])
def test_a_diffusion_model_gets_the_scheduler_that_vllm_would_pick(is_async):
    from vllm.config import DiffusionConfig

    config = configure(hf_overrides={"canvas_length": 32})
    config.diffusion_config = DiffusionConfig(canvas_length=32)
    config.scheduler_config.async_scheduling = is_async
    name = type(Driver(config).scheduler).__name__
    assert name == ("DiffusionAsyncScheduler" if is_async else "DiffusionScheduler")
