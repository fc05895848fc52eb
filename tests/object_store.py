"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on PATH.

Import the fixture `object_store` into a test module, and mark its tests `slow`.
"""

import contextlib
import json
import shutil
import subprocess
import time
from typing import Any, NamedTuple

import pytest
from pyarrow import fs

from tests.jobs import free_addresses

_START_SECONDS = 90


class ObjectStore(NamedTuple):
    url: str
    options: dict[str, Any]


@pytest.fixture(scope="module")
def object_store(tmp_path_factory):
    """The URL of an empty bucket, and the storage options that reach it."""
    weed = shutil.which("weed")
    if weed is None:
        pytest.skip("SeaweedFS is not on PATH (conda-forge: seaweedfs)")
    folder = tmp_path_factory.mktemp("object_store")
    keys = {"accessKey": "test", "secretKey": "test-secret"}
    identity = {
        "name": "test",
        "credentials": [keys],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ("s3", "master", "volume", "filer")
    flags = [f"-{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    ports = [address.rpartition(":")[2] for address in free_addresses(len(flags))]
    command = [
        *(weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32"),
        *(f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
    ]
    # With keys and a region given, the client asks no metadata service for them.
    options = {
        "endpoint_override": f"127.0.0.1:{ports[0]}",
        "scheme": "http",
        "region": "us-east-1",
        "access_key": keys["accessKey"],
        "secret_key": keys["secretKey"],
    }
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        _wait_until_writable(options, server, folder / "log")
        yield ObjectStore("s3://bucket", options)
    finally:
        server.kill()
        server.wait()


def _wait_until_writable(options, server, log):
    deadline = time.monotonic() + _START_SECONDS
    filesystem = fs.S3FileSystem(**options, allow_bucket_creation=True)
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            filesystem.create_dir("bucket")
            with filesystem.open_output_stream("bucket/ready") as file:
                file.write(b"ready")
            filesystem.delete_file("bucket/ready")
            return
        time.sleep(0.2)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
