"""A real S3 server on loopback, and AWS settings that can reach nothing else."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import ROOT, quiet_ports, skip_unless, wait_until

ACCESS_KEY, SECRET_KEY, REGION = "dummy", "dummysecret", "us-east-1"
_PORTS = ("master", "volume", "filer", "s3")


def confine_aws():
    """For this process and its children: dummy credentials, no AWS file, and a dead endpoint.

    Returns the socket that keeps the endpoint's port taken. It never listens.
    """
    for name in [name for name in os.environ if name.startswith(("AWS_", "BOTO_"))]:
        del os.environ[name]
    dead_end = socket.socket()
    dead_end.bind(("127.0.0.1", 0))
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{dead_end.getsockname()[1]}",
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_DEFAULT_REGION=REGION,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
    )
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1,localhost"]))
    return dead_end


def weed():
    """The program: the one that `.ci/run` installs, or else one on the path."""
    return shutil.which("weed", path=f"{ROOT}/.venvs/seaweedfs/bin:{os.environ.get('PATH', '')}")


@functools.cache
def _client_of(endpoint):
    import boto3
    from botocore.config import Config

    session = boto3.session.Session(ACCESS_KEY, SECRET_KEY, region_name=REGION)
    config = Config(retries={"mode": "standard", "total_max_attempts": 5}, max_pool_connections=32)
    return session.client("s3", endpoint_url=endpoint, config=config)


class Seaweed:
    """SeaweedFS with one bucket in use: `bucket`, at `url`. `client` is boto3's.

    LMCache puts the bucket in the host's name. With `for_lmcache`, the host 127.0.0.1 is read as
    the bucket 127 in the domain 0.0.1, and other clients must say localhost.
    """

    def __init__(self, folder, for_lmcache=False):
        skip_unless(weed(), "seaweedfs is not installed, so S3 is untested; see docs/s3.md")
        folder.mkdir(parents=True, exist_ok=True)
        keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        user = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = [f"-{name}.port{kind}" for name in _PORTS for kind in ("", ".grpc")]
        ports = dict(zip(flags, quiet_ports(len(flags)), strict=True))
        self.port = ports["-s3.port"]
        self.endpoint = f"http://{'localhost' if for_lmcache else '127.0.0.1'}:{self.port}"
        self._command = [weed(), "server", f"-dir={folder}", "-s3", f"-s3.config={folder}/s3.json"]
        self._command += [f"{flag}={port}" for flag, port in ports.items()]
        self._command += (
            "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none "
            "-s3.port.iceberg=0 -master.volumeSizeLimitMB=256 -volume.max=200 "
            f"-volume.preStopSeconds=0 {'-s3.domainName=0.0.1' if for_lmcache else ''}"
        ).split()
        if shutil.which("setpriv"):  # so that it ends with the tests, even if they are killed
            self._command[:0] = ["setpriv", "--pdeathsig", "KILL"]
        self._folder = folder
        self._ports = list(ports.values())
        self.client = _client_of(self.endpoint)
        self.start()
        self.use_bucket("127" if for_lmcache else "kv-cache")

    def start(self):
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self._folder
            )
        try:
            wait_until(self._listens, "seaweedfs", 120)
        except BaseException:
            self.kill()
            raise

    def _listens(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-2000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def use_bucket(self, name):
        self.client.create_bucket(Bucket=name)
        self.bucket = name
        # For about 15 seconds, a new server may hold up any write but its first.
        for number in range(8):
            self.write(f"warm-up-{number}", b"kv")
        self.flush()
        self.url = f"s3://{name}?lease=2"  # so that a killed runner's lock ends soon

    @contextlib.contextmanager
    def as_the_endpoint(self):
        """Makes it the endpoint of this process and its children."""
        before = os.environ["AWS_ENDPOINT_URL"]
        os.environ["AWS_ENDPOINT_URL"] = self.endpoint
        try:
            yield self
        finally:
            os.environ["AWS_ENDPOINT_URL"] = before

    def write(self, key, payload):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=payload)

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def flush(self):
        while keys := self.keys():  # its listing can end early
            objects = [{"Key": key} for key in keys[:1000]]
            self.client.delete_objects(Bucket=self.bucket, Delete={"Objects": objects})

    def kill(self):
        self._process.kill()
        self._process.wait()
        for port in self._ports:
            for left_behind in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left_behind.unlink()


class BucketWriter:
    """Writes as LMCache's S3 back ends do, to the endpoint of the AWS settings."""

    def __init__(self, url, path="inprocess"):
        self._bucket = url.removeprefix("s3://").partition("?")[0]
        self._path = path
        self._client = _client_of(os.environ["AWS_ENDPOINT_URL"])

    def write(self, payloads):
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(self._write, payloads, payloads.values()))

    def _write(self, name, payload):
        key = name.replace("/", "_") if self._path == "inprocess" else name
        self._client.put_object(Bucket=self._bucket, Key=key, Body=payload)
