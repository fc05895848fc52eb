"""An empty folder on each kind of file system, and ways to fail or pause each call to it.

Import all the fixtures into a conftest. S3 is a real server; GCS and HDFS are stand-ins under
pyarrow's own clients.
"""

import ctypes
import errno
import fcntl
import http.client
import itertools
import os
import secrets
import shutil
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from pyarrow import fs

from tf_ps.storage import files, gcs, hdfs
from tf_ps.storage.filesystem import resolve

HERE = Path(__file__).parent
# One call is refused; one takes effect but seems refused; or all are from then on, as after a kill.
FAILURES = ["refused", "reply lost", "outage"]
_METHODS = (
    *("get_file_info", "create_dir", "delete_dir", "delete_file", "move", "copy_file"),
    *("open_input_stream", "open_input_file", "open_output_stream"),
)


def slow(*kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


class Place:
    def __init__(self, url, options=None, fail=None):
        """`fail(first, last, loses_reply)` sets the failing calls, and gives the count so far."""
        self.url, self.options, self._fail = url, options, fail

    def within(self, name):
        return Place(f"{self.url}/{name}", self.options, self._fail)

    def write(self, name, data=b""):
        filesystem, path = resolve(f"{self.url}/{name}", self.options)
        if filesystem.type_name == "local":
            filesystem.create_dir(os.path.dirname(path))
        with filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(data)

    def names(self):
        filesystem, top = resolve(self.url, self.options)
        listing = filesystem.get_file_info(fs.FileSelector(top, True, recursive=True))
        return sorted(info.path[len(top) + 1 :] for info in listing if info.is_file)

    def contents(self):
        return {name: files.read(f"{self.url}/{name}", self.options) for name in self.names()}

    def each_failure(self, failure, stride=1):
        """Gives `attempt(action)`, which fails at the next call each time, until none is left.

        `attempt` returns whether the action ended without an error.
        """
        reached = True

        def attempt(action):
            nonlocal reached
            self._fail(first, 1 << 30 if failure == "outage" else first, failure == "reply lost")
            try:
                action()
            except OSError:
                return False
            finally:
                reached = self._fail(-1, -1, False) > first
            return True

        for first in itertools.count(0, stride):
            yield attempt
            if not reached:
                assert first > 0
                return


class Calls:
    """Sees every call that Python makes to a file system."""

    def __init__(self):
        self._here = threading.local()
        self._count, self._failing, self._loses_reply = 0, range(0), False

    def fail(self, first, last, loses_reply):
        count, self._count = self._count, 0
        self._failing, self._loses_reply = range(first, last + 1), loses_reply
        return count

    @contextmanager
    def before(self, number, action):
        """Runs `action` before that call of this thread. Gives a list that then has its result."""
        done, counter = [], itertools.count()
        self._here.hook = lambda: next(counter) == number and done.append(action())
        try:
            yield done
        finally:
            self._here.hook = None

    def wrap(self, method):
        def call(*args, **kwargs):
            if hook := getattr(self._here, "hook", None):
                hook()
            self._count += 1
            if self._count - 1 not in self._failing:
                return method(*args, **kwargs)
            with suppress(OSError):
                _ = self._loses_reply and method(*args, **kwargs)
            raise OSError(errno.EIO, "an injected failure")

        return call

    def watching(self, kind):
        methods = {name: self.wrap(getattr(kind, name)) for name in _METHODS}
        return type(kind.__name__, (kind,), methods)


@pytest.fixture
def calls(monkeypatch):
    seen = Calls()
    kinds = (fs, "LocalFileSystem"), (fs, "S3FileSystem"), (gcs, "Gcs"), (hdfs, "Hdfs")
    for module, name in kinds:
        monkeypatch.setattr(module, name, seen.watching(getattr(module, name)))
    monkeypatch.setattr(files, "open", seen.wrap(open), raising=False)
    return seen


@pytest.fixture(scope="session")
def gcs_server():
    command = [sys.executable, HERE / "gcs_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())

            def fail(first, last, loses_reply):
                with closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
                    client.request("GET", f"/fail?{first=}&{last=}&loses_reply={loses_reply:d}")
                    return int(client.getresponse().read())

            # With a token given, the client asks no metadata service for one.
            options = {
                "endpoint_override": f"127.0.0.1:{port}",
                "scheme": "http",
                "access_token": "test",
                "credential_token_expiration": datetime.now() + timedelta(1),
            }
            yield Place("gs://bucket", options, fail)
        finally:
            server.kill()


_libhdfs = []  # pyarrow loads one for good, and each conftest has its own copy of a fixture


@pytest.fixture
def libhdfs(tmp_path_factory, monkeypatch):
    if not _libhdfs:
        folder = tmp_path_factory.mktemp("hdfs")
        (folder / "lib/server").mkdir(parents=True)
        library = folder / "libhdfs.so"
        subprocess.run(["cc", "-shared", "-fPIC", HERE / "libhdfs.c", "-o", library], check=True)
        shutil.copy(library, folder / "lib/server/libjvm.so")
        _libhdfs.extend([folder, ctypes.CDLL(str(library))])
        (ctypes.c_char * 2048).in_dll(_libhdfs[1], "root").value = os.fsencode(folder)
    for name in ("ARROW_LIBHDFS_DIR", "JAVA_HOME"):
        monkeypatch.setenv(name, str(_libhdfs[0]))
    monkeypatch.delenv("HADOOP_HOME", raising=False)
    return _libhdfs[1]


def _hdfs(library):
    def fail(first, last, loses_reply):
        count = ctypes.c_int.in_dll(library, "calls").value
        values = {"first_failing": first, "last_failing": last, "loses_reply": loses_reply}
        for name, value in {**values, "calls": 0}.items():
            ctypes.c_int.in_dll(library, name).value = value
        return count

    return Place("hdfs://me@127.0.0.1:9", None, fail)


def _no_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.fixture(params=["disk", "hdfs", "gcs", *slow("s3")])
def place(request, calls, tmp_path, monkeypatch):
    if request.param == "hdfs":
        top = _hdfs(request.getfixturevalue("libhdfs"))
    elif request.param == "gcs":
        top = request.getfixturevalue("gcs_server")
    elif request.param == "s3":
        top = Place(*request.getfixturevalue("object_store"), calls.fail)
    else:
        top = Place(str(tmp_path), None, calls.fail)
    if request.param == "disk without locks":
        monkeypatch.setattr(fcntl, "flock", _no_locks)
    return top.within(secrets.token_hex(4))


@pytest.fixture
def nfs(monkeypatch):
    """Locks as two NFS hosts see them: a folder's excludes nobody, and a file's needs its mode."""
    flock = fcntl.flock

    def on_nfs(descriptor, operation):
        if os.path.isdir(descriptor):
            return
        unfit = {fcntl.LOCK_EX: os.O_RDONLY, fcntl.LOCK_SH: os.O_WRONLY}
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if mode == unfit.get(operation & ~fcntl.LOCK_NB):
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", on_nfs)
