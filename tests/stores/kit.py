"""What the stores' tests share."""

from keyengine import Request
from migrate import fleet
from seaweed import BucketWriter
from support import make_engine

P = list(range(80))
TARGETS = ["native", "lmcache-inprocess", "lmcache-mp"]


def names_of(request=None, **settings):
    engine = make_engine(chunk_size=8, **settings)
    return engine.stored_names(engine.keys(request or Request(P)), all_shards=True)


def legacy_names(path="inprocess", **identity):
    engine = make_engine(chunk_size=8, legacy={"vllm": False, "path": path})
    return engine.legacy_keys(Request(P, **identity)).texts()


def copy_a_batch(reopen, batch, new_names):
    with reopen() as store:
        return store.copy([(entry, new_names[name.hash]) for entry, name in store.describe(batch)])


class StockWriter(fleet.StockWriter):
    def __init__(self, url, path="inprocess", local_disk=False):
        super().__init__(url, path, local_disk)
        self._bucket = BucketWriter(url, path) if str(url).startswith("s3:") else None

    def write(self, entries):
        if self._bucket is None:
            return super().write(entries)
        self._bucket.write({name: self.whole(kv, self._path) for name, kv in entries.items()})

    def write_foreign(self, name):
        if self._bucket is None:
            return super().write_foreign(name)
        self._bucket.write({name: b"foreign"})
