import os
import time
from functools import partial
from pathlib import Path

import pytest

from adapters.builders import write_adapter
from keyengine import KeyEngineError, adapter_digest
from keyengine.adapters.common.lora_watch import LoRAWatch, SlotState
from keyengine.adapters.common.weights_watch import WeightsState, WeightsWatch, with_weight_version
from support import make_engine


def follow(watch, slot, folder):
    """The slot's digest, or the reason why it has none."""
    try:
        return watch.follow_files(slot, str(folder), lambda: Path(folder), "sql")
    except KeyEngineError as error:
        return error.reason


def test_a_slot_is_named_by_its_content_wherever_that_lies(tmp_path):
    here, there = (write_adapter(tmp_path / name, b"1") for name in "ab")
    watch = LoRAWatch()
    assert watch.state(1) is SlotState.UNSEEN
    assert follow(watch, 1, here) == follow(watch, 1, there) == adapter_digest(here)
    assert follow(watch, 1, write_adapter(tmp_path / "c", b"2")) == "adapter_changed"
    assert follow(watch, 1, here) == "adapter_changed"


def test_a_slot_stays_unsure_when_its_first_files_are_back(tmp_path):
    link = tmp_path / "current"

    def point_at(name):
        link.unlink(missing_ok=True)
        link.symlink_to(tmp_path / name)

    write_adapter(tmp_path / "old", b"1")
    write_adapter(tmp_path / "new", b"2")
    watch = LoRAWatch()
    point_at("old")
    digest = follow(watch, 1, link)
    point_at("new")
    assert follow(watch, 1, link) == "adapter_changed"
    point_at("old")
    assert (follow(watch, 1, link), watch.state(1)) == ("adapter_changed", SlotState.UNSURE)
    assert follow(watch, 2, link) == digest


def test_files_that_are_newer_than_the_engine_need_trust(tmp_path):
    old = write_adapter(tmp_path / "old", b"1")
    wary = LoRAWatch(trust_new=False)
    started = time.time_ns()
    new = write_adapter(tmp_path / "new", b"2")
    while os.stat(new).st_ctime_ns <= started:  # the kernel's clock for files is coarse
        os.utime(new)
    assert (follow(wary, 1, old), follow(wary, 2, new)) == (adapter_digest(old), "adapter_new")
    assert follow(LoRAWatch(), 2, new) == adapter_digest(new)


def test_a_folder_that_changes_during_its_load_is_unsure(tmp_path):
    folder = write_adapter(tmp_path, b"1")
    watch = LoRAWatch()
    with watch.loading("steady", folder):
        digest = adapter_digest(folder)
    with watch.loading("rewritten", folder):
        write_adapter(tmp_path, b"2")
    assert (watch.digest("steady"), watch.digest("rewritten")) == (digest, None)
    with watch.loading("steady", folder):
        pass
    assert watch.state("steady") is SlotState.UNSURE


def test_weights_in_memory_are_digested_again_only_when_their_stamp_changes():
    watch = LoRAWatch()
    digests = iter("abc")
    seen = [watch.follow_memory(1, stamp, lambda: next(digests)) for stamp in (0, 0, 1, 0)]
    assert seen == ["a", "a", "b", "c"]


def weights_watch(**options):
    return WeightsWatch("1", partial(with_weight_version, make_engine()), **options)


def test_each_version_has_its_own_namespace_and_each_change_counts():
    watch = weights_watch()
    seen = []
    for version in "1121":
        watch.follow(version)
        seen.append((watch.engine.namespace_id, watch.updates))
    first, same, other, back = (namespace for namespace, _ in seen)
    assert first == same == back != other
    assert [updates for _, updates in seen] == [0, 0, 1, 2]


def test_no_version_names_weights_that_are_being_updated():
    watch = weights_watch()
    watch.begin_update()
    watch.name("2")
    assert watch.state is WeightsState.UPDATING
    watch.end_update()
    assert watch.state is WeightsState.UNNAMED
    watch.name("2")
    assert (watch.state, watch.version) == (WeightsState.NAMED, "2")


@pytest.mark.parametrize(
    ("retires", "state"), [(True, WeightsState.UNNAMED), (False, WeightsState.NAMED)]
)
def test_an_old_version_names_new_weights_only_where_that_is_deliberate(retires, state):
    watch = weights_watch(retires_versions=retires)
    watch.lose()
    watch.name("1")
    assert watch.state is state
