"""What the stores' tests share."""

from keyengine import Request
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
