"""What the service's tests share: both ends joined in memory, and a real server process."""

import re
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import msgspec
import zmq

from keyengine import ExtraKey, LoRA, Media, PromptEmbeds, Request
from keyengine.wire.calls import Caller
from keyengine.wire.handler import Handler
from support import BASE, command, wait_until, write_config

SMALL = BASE | {"chunk_size": 4}
PROMPT = list(range(7001, 7017))
SALT = "secret-tenant"
EVERYTHING = Request(
    PROMPT,
    mm=[Media("content:9f2c", 4, 3, legacy_identifier="9f2c")],
    lora=LoRA("sql", digest="ab12", start=2),
    cache_salt=SALT,
    prompt_embeds=PromptEmbeds([None, bytes(range(32))]),
    tags={"team": "a", "tier": 1, "share": 1.0, "beta": True},
    request_configs={"lmcache.skip_save": True},
)

pack, unpack = msgspec.msgpack.encode, msgspec.msgpack.decode


class Steering:
    name = "steering"
    covers = ("extra.steering",)

    def __init__(self, scale=1):
        self.scale = scale

    def extra_keys(self, request):
        if "steering" in request.extra:
            yield ExtraKey([request.extra["steering"], self.scale])


def fill(engine, store, chain, chunks=None):
    """Store the first `chunks` of a chain, on every shard."""
    names = engine.stored_names(chain, all_shards=True)
    for name in names if chunks is None else names[: chunks * len(names) // len(chain)]:
        store.put(name, b"kv")


class Joined:
    """A client's and a server's protocol logic, with no socket between them."""

    def __init__(self, client_engine, server_engine, store, **options):
        self.caller = Caller(client_engine)
        self.handler = Handler(server_engine, store, **options)

    def __getattr__(self, operation):
        def run(*arguments):
            call = getattr(self.caller, operation)(*arguments)
            return self.caller.read(call, self.handle(call.frames))

        return run

    def handle(self, frames):
        return self.handler.answer(self.handler.read(frames))

    def edited(self, call, edit):
        """The reply's body, after `edit(header, body)` has changed the call."""
        header, body = map(unpack, call.frames)
        edit(header, body)
        return unpack(self.handle([pack(header), pack(body)])[1])


class Service:
    """A real `keyengine serve`, which can be killed and started again on its endpoint."""

    def __init__(self, folder, store_url, *flags, settings=SMALL, config=None, bind=None):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.config = config or write_config(self.folder / "config.toml", settings)
        self.endpoint = f"ipc://{self.folder}/s" if bind is None else bind
        self._arguments = ["serve", "--config", self.config, "--store", store_url, *flags]
        self._log = self.folder / "log"
        self.start()

    def start(self):
        bind = ["--bind", self.endpoint] if self.endpoint else []
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command(*self._arguments, *bind), stderr=log, umask=0)
        wait_until(lambda: "\n" in self.log or self.process.poll() is not None, "the server")
        started = re.search(r"serving .* on (\S+)", self.log)
        assert started, self.log
        self.endpoint = started[1]

    @property
    def log(self):
        return self._log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        assert self.process.wait(30) == 0, self.log
        assert "Traceback" not in self.log

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextmanager
def raw_socket(endpoint, kind=zmq.DEALER, **options):
    """A client written from docs/protocol.md, or a careless one."""
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.linger, socket.rcvtimeo, socket.sndtimeo = 0, 30_000, 30_000
        for name, value in options.items():
            setattr(socket, name, value)
        socket.connect(endpoint)
        yield socket
