"""The soak's client processes: half run threads with blocking clients, and half run asyncio."""

import asyncio
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

from keyengine import KeyEngine, Media, Request
from keyengine.wire import AsyncClient, Client, UnavailableError
from wire.kit import SMALL

PROCESSES, CLIENTS_EACH = 4, 8
CALLS = int(os.environ.get("KEYENGINE_SOAK_CALLS", 8000))  # in each stretch of measured memory
SECONDS = 120 + CALLS // 100
SETTINGS = SMALL | {"chunk_size": 128}


def cases():
    """One prompt under many identities. Each has another number of chunks, so a mix-up shows."""
    prompt = list(range(2048))
    identities = [{"cache_salt": f"tenant-{n}"} for n in range(8)] + [{}, {"tags": {"team": "a"}}]
    identities += [{"cache_salt": "tenant-0", "lora": name} for name in "ab"]
    identities += [{"cache_salt": "tenant-1", "mm": [Media(name, 0, 64)]} for name in "abc"]
    return [(Request(prompt, **each), chunks) for chunks, each in enumerate(identities, 1)]


class Tally:
    def __init__(self, counts, stop):
        self._counts, self._stop = counts, stop
        self._deadline = time.monotonic() + SECONDS
        self.wrong, self.outages = [], 0

    def queries(self, engine, seed):
        chance, known = random.Random(seed), cases()
        known += [(engine.keys(request), chunks) for request, chunks in known]
        for _ in range(10 * CALLS):
            if self._stop.value or time.monotonic() > self._deadline:
                return
            # A few deadlines are too short, so that late replies are always in the air.
            timeout = 0.002 if chance.random() < 0.02 else 0.5
            yield *zip(*chance.sample(known, chance.choice([1, 1, 1, 2])), strict=True), timeout

    def check(self, seed, hits, expected):
        if [hit.chunks for hit in hits] != list(expected):
            self.wrong.append((hits, expected))
        self._counts[seed] += 1


def blocking_client(engine, endpoint, tally, seed):
    with Client(engine, endpoint) as client:
        for queries, expected, timeout in tally.queries(engine, seed):
            try:
                if len(queries) == 1:
                    tally.check(seed, [client.lookup(*queries, timeout=timeout)], expected)
                else:
                    tally.check(seed, client.lookup_batch(queries, timeout=timeout), expected)
            except UnavailableError:
                tally.outages += 1


async def async_client(engine, endpoint, tally, seed):
    async with AsyncClient(engine, endpoint) as client:
        for queries, expected, timeout in tally.queries(engine, seed):
            calls = [client.lookup(query, timeout=timeout) for query in queries]
            hits = await asyncio.gather(*calls, return_exceptions=True)
            if any(isinstance(hit, UnavailableError) for hit in hits):
                tally.outages += 1
            else:
                tally.check(seed, hits, expected)


def share(*shared):
    global SHARED
    SHARED = shared


def run_clients(endpoint, number):
    engine, (counts, stop, process_ids) = KeyEngine(SETTINGS), SHARED
    tally, process_ids[number] = Tally(counts, stop), os.getpid()
    seeds = range(number * CLIENTS_EACH, (number + 1) * CLIENTS_EACH)

    async def together():
        await asyncio.gather(*(async_client(engine, endpoint, tally, seed) for seed in seeds))

    if number % 2:
        asyncio.run(together())
    else:
        with ThreadPoolExecutor(CLIENTS_EACH) as pool:
            list(pool.map(lambda seed: blocking_client(engine, endpoint, tally, seed), seeds))
    return tally.wrong, tally.outages
