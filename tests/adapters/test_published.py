"""The file that an engine keeps current, and its reader. tests/engines has the engine's part."""

import gc
import os
import resource
import signal
import threading
import tomllib
from contextlib import closing, contextmanager

import pytest
from publishing import publish

from keyengine import Config, ConfigError, IdentityError, KeyEngine, LoRA
from keyengine.adapters.vllm import PublishedConfig
from support import BASE, json_lines, run_cli, wait_until, write_config, write_log


def namespace_of(version):
    return KeyEngine(BASE | {"namespace": {"weight_version": version}}).namespace_id


def seen(published):
    """Its namespace, or why it has none."""
    try:
        return published.engine().namespace_id
    except (ConfigError, IdentityError) as error:
        return error.reason


@pytest.fixture
def file(tmp_path):
    return tmp_path / "resolved.toml"


@pytest.fixture
def publisher(file):
    with closing(publish(file, BASE)) as publisher:
        yield publisher


@pytest.fixture
def published(publisher, file):
    return PublishedConfig(file)


def test_it_is_a_plain_config_whatever_a_lora_is_called(publisher, published, file):
    name = 'a\nmodel = "other"\r\x7f\u2028\u202e "é" # \\'
    publisher.name_lora(name, "ab12")
    assert published.lora(name) == LoRA(name, "ab12")
    assert Config.load(file) == Config.load(BASE) == published.engine().config
    assert tomllib.loads(file.read_text()).keys() <= set(Config.__struct_fields__)


def test_every_quick_change_is_seen(publisher, published):
    for number in range(100, 200):
        publisher.name_weights(None)
        publisher.name_weights(str(number))
        assert seen(published) == namespace_of(str(number))


def test_a_change_of_loras_keeps_the_engine(publisher, published):
    engine = published.engine()
    publisher.name_lora("sql", "ab12")
    assert published.engine() is engine


def test_unknown_weights_give_no_reader_a_namespace_that_an_engine_has(publisher, published, file):
    publisher.name_weights("1")
    publisher.name_weights(None)
    assert seen(published) == "weights_unknown"
    assert KeyEngine(file).namespace_id not in (namespace_of("1"), KeyEngine(BASE).namespace_id)
    log = write_log(file.with_name("log"), [{"tokens": [1] * 256}])
    done = run_cli("lookup", log, "--config", file, "--store", file.parent, "--json")
    assert json_lines(done.stdout)[0]["hit_tokens"] == 0 and "had no name" in done.stderr
    done = run_cli("migrate", "apply", "--config", file, "--store", file.parent, status=1)
    assert "no engine reads" in done.stderr


def test_the_version_file_is_followed_with_no_word_from_the_scheduler(file, tmp_path):
    version = tmp_path / "version"
    with closing(publish(file, BASE, version_file=version)) as publisher:
        published = PublishedConfig(file)
        assert seen(published) == "weights_unknown"
        for text, expected in [("1\n", namespace_of("1")), ("", "weights_unknown")]:
            version.write_text(text)
            wait_until(lambda expected=expected: seen(published) == expected, "the new version")
        version.write_text("2")
        publisher.name_weights("1")  # a scheduler that read the file a moment too early
        assert seen(published) == namespace_of("2")


@pytest.mark.parametrize("closes", [True, False])
def test_its_thread_ends_and_its_file_stays(file, tmp_path, closes):
    (tmp_path / "version").write_text("1")
    before = set(threading.enumerate())
    publisher = publish(file, BASE, version_file=tmp_path / "version")
    [thread] = set(threading.enumerate()) - before
    if closes:
        publisher.close()
        publisher.name_lora("late", "ab12")
    else:
        del publisher
        gc.collect()
    thread.join(30)
    assert not thread.is_alive()
    assert seen(PublishedConfig(file)) == namespace_of("1") and "late" not in file.read_text()


def test_a_reader_never_sees_half_a_file(publisher, published):
    def update():
        for number in range(50):
            publisher.name_weights(str(number % 2))

    publisher.name_weights("0")
    writer = threading.Thread(target=update)
    writer.start()
    found = {seen(published)}
    while writer.is_alive():
        found.add(seen(published))
    assert found <= {namespace_of("0"), namespace_of("1")}


def test_a_model_is_the_base_a_lora_or_refused(publisher, published):
    publisher.name_lora("sql", "ab12")
    publisher.name_lora("unsure", None)
    publisher.name_lora("gone", "cd34")
    publisher.forget_lora("gone")
    assert [published.lora(name) for name in (None, "", "chat", "/models/base")] == [None] * 4
    assert published.lora("sql") == LoRA("sql", "ab12")
    for name, message in [("unsure", "not sure which weights"), ("gone", "base model 'chat' or")]:
        with pytest.raises(IdentityError, match=message):
            published.lora(name)


def test_past_the_limit_of_a_config_the_oldest_loras_are_left_out(publisher, published, file):
    names = [f"{number}{'é' * 2000}" for number in range(95)]
    for name in names:
        publisher.name_lora(name, "ab12")
    assert Config.load(file) == Config.load(BASE) and published.lora(names[-1])
    with pytest.raises(IdentityError, match="published no LoRA"):
        published.lora(names[0])


@contextmanager
def no_room():
    """Every write to a file fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("can_unlink", [True, False])
def test_a_failed_write_withdraws_the_file_until_one_works(
    publisher, published, file, caplog, monkeypatch, can_unlink
):
    def unlink_only_drafts(path, unlink=os.unlink):
        if path == str(file):
            raise PermissionError
        unlink(path)

    if not can_unlink:  # root may change any folder
        monkeypatch.setattr(os, "unlink", unlink_only_drafts)
    with no_room():
        publisher.name_weights("2")
        during = seen(published), file.exists() and file.read_text()
    assert during == ("unpublished", False if can_unlink else "")
    assert caplog.records[0].levelname == "ERROR" and "File too large" in caplog.text
    wait_until(lambda: seen(published) == namespace_of("2"), "the next try")
    assert os.listdir(file.parent) == [file.name]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_each_rank_has_a_file_and_the_plain_name_has_one_writer(file, order):
    ranks = {rank: publish(file, BASE, rank=rank) for rank in order}
    files = [file, file.with_name("resolved.dp1.toml"), file.with_name("resolved.dp2.toml")]
    for rank in sorted(ranks):
        ranks[rank].name_weights(str(rank))
    assert [seen(PublishedConfig(each)) for each in files] == list(map(namespace_of, "012"))

    ranks[0].close()  # as on a node that has no rank 0
    ranks[2].name_weights("3")
    ranks[1].name_weights("4")
    assert seen(PublishedConfig(file)) == namespace_of("3")


def test_a_file_that_no_engine_keeps_is_refused(publisher, published, file, tmp_path):
    whole = file.read_text()
    texts = {
        write_config(tmp_path / "own", BASE).read_text(): "no engine keeps",
        whole.replace('"format": 1', '"format": 2'): "later release",
        whole + "=": "damaged",
        whole + "#" * 2**20: "1 MiB",
    }
    for text, message in texts.items():
        file.write_text(text)
        for read in (published.engine, lambda: PublishedConfig(file)):
            with pytest.raises(ConfigError, match=message):
                read()
    for path in (tmp_path, tmp_path / "none", BASE):
        with pytest.raises(ConfigError, match=r"keyengine\.write_config"):
            PublishedConfig(path)
    file.write_text(whole.replace('"format": 1', '"format": 1, "later": true'))
    assert published.engine().config == Config.load(BASE)
