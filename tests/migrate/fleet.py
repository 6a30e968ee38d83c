"""A stock LMCache fleet, as far as a store sees one. tests/engines checks this against LMCache."""

import io
import json
import os
from pathlib import Path

import redis

from keyengine import KeyEngine
from keyengine.logs import read_log
from keyengine.logs.keying import RecordKeyer
from keyengine.logs.requests import encode_record
from keyengine.migration import Migration
from keyengine.stores import open_store
from seaweed import BucketWriter
from support import BASE, write_config, write_log

HEADER = b"header:"
_OF_ANY_RECORD = ("timestamp", "started", "bypassed", "outcome", "prompt_embeds")


class StockWriter:
    """Writes as LMCache's backends do, without going through keyengine's stores."""

    def __init__(self, url, path="inprocess", local_disk=False):
        self._path, self._local_disk, self._folder, self._redis = path, local_disk, None, None
        self._bucket = None
        if str(url).startswith("s3://"):
            self._bucket = BucketWriter(url, path)
        elif not str(url).startswith("redis://"):
            self._folder = Path(url)
        elif (client := redis.Redis.from_url(url)).info()["cluster_enabled"]:
            self._redis = redis.RedisCluster.from_url(url)
        else:
            self._redis = client

    @staticmethod
    def whole(kv, path="inprocess"):
        return HEADER + kv if path == "inprocess" else kv

    def write(self, entries):
        if self._bucket is not None:
            self._bucket.write({name: self.whole(kv, self._path) for name, kv in entries.items()})
            return
        if self._redis is None:
            for name, kv in entries.items():
                self._write_file(name, kv)
            return
        pipeline = self._redis.pipeline(transaction=False)
        for name, kv in entries.items():
            parts = {"kv_bytes": kv, "metadata": HEADER} if self._path == "inprocess" else {"": kv}
            for suffix, value in parts.items():
                pipeline.set(name + suffix, value)
        pipeline.execute()

    def _write_file(self, name, kv):
        if self._local_disk:
            (self._folder / (name.replace("/", "-") + ".pt")).write_bytes(kv)
            return
        marked = name.replace("@", "@0x", 1) if self._path == "mp" else name
        file = self._folder / (marked.replace("/", "-SEP-") + ".data")
        file.with_suffix(".tmp").write_bytes(self.whole(kv, self._path))
        os.replace(file.with_suffix(".tmp"), file)

    def write_foreign(self, name):
        if self._bucket is not None:
            self._bucket.write({name: b"foreign"})
        elif self._redis is None:
            (self._folder / name).write_bytes(b"foreign")
        else:
            self._redis.set(name, b"foreign")


def contents(url):
    with open_store(url) as store:
        return {entry.name: store.read(entry) for entry, _ in store.scan()}


class Deployment:
    """A store that stock LMCache filled from `records`, with its config and log."""

    def __init__(self, url, folder, records, local_disk=False, **settings):
        legacy = {"vllm": False} | settings.pop("legacy", {})
        self.url, self.settings = url, BASE | {"chunk_size": 8, "legacy": legacy} | settings
        self.engine = KeyEngine(self.settings)
        self.config = write_config(folder / "config.toml", self.settings)
        self.log = write_log(folder / "requests.jsonl", records)
        self.writer = StockWriter(url, self.engine.config.legacy.path, local_disk)
        self.requests = [entry.known for entry in read_log(self.log)]
        written = {}
        for request, record in zip(self.requests, records, strict=True):
            if not record.get("bypassed"):
                names = self.engine.stored_names(self.engine.legacy_keys(request), all_shards=True)
                written |= {name: name.encode() for name in names}
        self.writer.write(written)

    def migration(self, engine=None, **options):
        return Migration(engine or self.engine, open_store(self.url), **options)

    def apply(self, trust_log=True, engine=None, progress=None, **options):
        migration = self.migration(engine, progress=progress)
        return migration.apply(read_log(self.log), trust_log=trust_log, **options)

    def arguments(self, verb):
        log = ["--log", self.log, "--trust-log"] if verb in ("plan", "apply") else []
        return ["migrate", verb, "--config", self.config, "--store", self.url, *log]

    def cached(self, request):
        """For each chunk, whether it is there under schema 2."""
        return open_store(self.url).contains(self.engine.stored_names(self.engine.keys(request)))

    def expected_after_apply(self):
        """The whole store after a clean run, if every entry is promotable."""
        engine, expected = self.engine, {}
        for request in self.requests:
            old = engine.stored_names(engine.legacy_keys(request), all_shards=True)
            new = engine.stored_names(engine.keys(request), all_shards=True)
            for old_name, new_name in zip(old, new, strict=True):
                payload = StockWriter.whole(old_name.encode(), engine.config.legacy.path)
                expected[self.listed(old_name)] = expected[new_name] = payload
        return expected

    def listed(self, legacy_name):
        """The name as the store lists it."""
        is_flat = str(self.url).startswith("s3:") and self.engine.config.legacy.path != "mp"
        return legacy_name.replace("/", "_") if is_flat else legacy_name

    def apply_log(self, records, **options):
        write_log(self.log, records)
        return self.apply(**options)

    def clean(self):
        return self.engine.derive(legacy={"clean_for": self.engine.namespace_id})

    def set_time(self, request, written, chunks=slice(None)):
        """Say when the legacy files of `request` were written."""
        for name in self.engine.legacy_keys(request)[chunks]:
            os.utime(Path(self.url, name.replace("/", "-SEP-") + ".data"), (written, written))

    def evict(self, request, chunks=slice(None)):
        store = open_store(self.url)
        store.delete(filter(None, store.find(self.engine.legacy_keys(request)[chunks])))


def plain_records(count, chunks):
    return [{"tokens": [number, *range(8 * chunks - 1)]} for number in range(count)]


def keys_only(engine, records):
    """The records as a node with a keys-only log writes them."""
    keyer, lines = RecordKeyer(engine), []
    for record, entry in zip(records, as_log(records), strict=True):
        kept = {name: record[name] for name in _OF_ANY_RECORD if name in record}
        keyed = {"keyed": keyer.keyed(entry.known), "namespace": engine.namespace_id}
        lines.append(json.loads(encode_record(kept | keyed)))
    return lines


def as_log(records):
    return read_log(io.BytesIO("".join(json.dumps(each) + "\n" for each in records).encode()))


def records_but_evidence(url):
    return [name for name in open_store(url).record_names() if "evidence-" not in name]


def warnings(report):
    return " ".join(note for note in report.notes if note.startswith("WARNING"))


def reasons(report):
    return {reason: tally.entries for reason, tally in report.skipped.items()}
