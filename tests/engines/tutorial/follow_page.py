"""An operator follows docs/tutorial.md, on real servers. Run it with `make test-tutorial`.

The page runs once, and each test reads what was seen after its blocks.
"""

import ipaddress
import re
from typing import NamedTuple

import pytest

from engines.tutorial.deployment import Deployment
from engines.tutorial.page import lines_not_printed, read_blocks
from engines.vllm.whole_engine import CLOSE, distance
from support import wait_until

CONTROL, STOCK = "See the fault", "Fill the store"
LEGACY, DUAL, APPLY = "Phase legacy", "Phase dual", "Rename the rest"
NATIVE, PRUNE = "Phase native", "Prune"

HOT = [("mill", 64), ("mill --image red", 96), ("mill --salt acme", 64)]
RARE = [("barn --image blue", 96), ("barn --salt acme", 64)]
LORA_HIT = [("ferry --lora b", 64)]


def misses(*asked):
    return [(each, 0) for each in asked]


CACHED_TOKENS = {
    CONTROL: misses("ferry --lora b --salt new", "ferry --lora a") + LORA_HIT,
    STOCK: misses(*dict(HOT + RARE), "attic"),
    LEGACY: [
        *HOT,
        *RARE,
        *misses("mill --image green", "mill --salt bravo", "ferry --lora a", "ferry --lora b"),
    ],
    DUAL: [
        *HOT,
        *misses("mill --image yellow", "mill --salt carol", "ferry --lora a", "ferry --lora b"),
        *HOT,
        *LORA_HIT,
    ],
    APPLY: RARE + misses("mill --lora a", "barn --salt bravo"),
    NATIVE: [
        *HOT,
        *RARE,
        *LORA_HIT,
        *misses("mill --image white", "mill --lora b", "mill --salt delta", "attic"),
    ],
    PRUNE: HOT + RARE + LORA_HIT + misses("barn --lora b", "barn --salt carol"),
}


class Totals(NamedTuple):
    """After a step. The counters run from the engine's start."""

    phase: str
    hit_tokens: dict
    bypasses: dict
    legacy_entries: int
    new_entries: int


TOTALS = {
    LEGACY: Totals("legacy", {"1": 384, "2": 0}, {"legacy_lora": 2}, 19, 0),
    DUAL: Totals("dual", {"1": 224, "2": 288}, {}, 19, 16),
    APPLY: Totals("dual", {"1": 224, "2": 448}, {}, 19, 30),
    NATIVE: Totals("native", {"1": 0, "2": 448}, {}, 19, 39),
    PRUNE: Totals("native", {"1": 0, "2": 896}, {}, 0, 43),
}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    deployment = Deployment(tmp_path_factory.mktemp("tutorial"))
    yield deployment
    deployment.close()


@pytest.fixture(scope="module")
def run(deployment):
    print(f"\nThe servers' logs are in {deployment.work}")
    seen = []
    for block in read_blocks():
        seen.append(deployment.follow(block))
        print(f"--- {block.section}\n{seen[-1].printed}", end="", flush=True)
    return seen


def after(run, section):
    """The section's block that sends requests."""
    [seen] = [seen for seen in run if seen.block.section == section and seen.answers]
    return seen


def distance_from_cold(run, answer):
    answers = (each for seen in run for each in seen.answers)
    cold = next(each for each in answers if each.asked == answer.asked and not each.cached)
    return distance(answer._asdict(), cold._asdict())


def test_the_page_shows_what_was_printed(run):
    assert any(seen.block.shown for seen in run)
    assert [
        line for seen in run for line in lines_not_printed(seen.block.shown, seen.printed)
    ] == []


@pytest.mark.parametrize("section", CACHED_TOKENS)
def test_what_hits_and_what_misses(run, section):
    answers = after(run, section).answers
    assert [(answer.asked, answer.cached) for answer in answers] == CACHED_TOKENS[section]


def test_stock_answers_one_lora_from_the_kv_of_another(run):
    right, _, wrong = after(run, CONTROL).answers
    assert distance_from_cold(run, wrong) > CLOSE
    assert distance_from_cold(run, right._replace(asked=wrong.asked)) < CLOSE


def test_nothing_that_stock_stored_for_a_lora_is_declared_clean(run):
    emptied = [seen for seen in run if seen.block.section == CONTROL][-1]
    assert after(run, CONTROL).entries
    assert (emptied.entries, emptied.in_memory) == ({}, 0)


@pytest.mark.parametrize("section", TOTALS)
def test_every_hit_has_the_log_probabilities_of_a_cold_run(run, section):
    hits = [answer for answer in after(run, section).answers if answer.cached]
    assert max(distance_from_cold(run, hit) for hit in hits) < CLOSE


@pytest.mark.parametrize("section", TOTALS)
def test_the_first_hits_come_from_the_files(run, section):
    before = run[run.index(after(run, section)) - 1]
    assert before.in_memory == 0


@pytest.mark.parametrize("section", TOTALS)
def test_the_metrics(run, section):
    seen, expected = after(run, section), TOTALS[section]
    [namespace] = re.findall(r"keyengine: namespace (\w+)", after(run, LEGACY).log)
    assert seen.metric("keyengine_info", "phase", "namespace") == {
        f"{expected.phase} {namespace}": 1
    }
    assert seen.metric("keyengine_hit_tokens_total", "schema") == expected.hit_tokens
    assert seen.metric("keyengine_bypasses_total", "reason") == expected.bypasses
    assert seen.metric("vllm:external_prefix_cache_hits_total", "engine") == {
        "0": sum(expected.hit_tokens.values())
    }
    [requests] = seen.metric("vllm:e2e_request_latency_seconds_count", "model_name").values()
    assert seen.metric("keyengine_lookup_seconds_count", "engine") == {
        "0": requests - sum(expected.bypasses.values())
    }


@pytest.mark.parametrize("section", TOTALS)
def test_the_store(run, section):
    entries, expected = after(run, section).entries, TOTALS[section]
    assert entries[2] == expected.new_entries
    assert entries.total() - entries[2] == expected.legacy_entries


def test_a_bypass_is_logged_with_time_level_and_request_id(run):
    seen = after(run, LEGACY)
    bypassed = next(answer for answer in seen.answers if "--lora" in answer.asked)
    [line] = [line for line in seen.log.splitlines() if bypassed.id in line]
    assert re.search(r"WARNING \d\d-\d\d \d\d:\d\d:\d\d .*legacy_lora", line)


def test_a_router_hears_of_what_lmcache_stored(run):
    seen = after(run, NATIVE)
    blocks = [each for each in seen.events if each["type"] == "BlockStored"]
    announced = [token for each in blocks if each["medium"] == "CPU" for token in each["token_ids"]]
    assert announced[-64:] == seen.answers[-1].tokens[:64]


def test_the_servers_listen_on_loopback_only(run, deployment):
    addresses = {address for seen in run for address in seen.listening}
    assert {str(address.port) for address in addresses} >= set(deployment.ports.values())
    assert [each for each in addresses if not ipaddress.ip_address(each.ip).is_loopback] == []


def test_the_page_stops_what_it_started(run, deployment):
    wait_until(lambda: not deployment.shell.processes(), "the servers to end")
