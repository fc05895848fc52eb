"""An etcd on this machine, for servers that this process starts."""

import os
import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.placement import admin
from tf_ps.placement.etcd import PASSWORD, USER, Etcd, EtcdAddress
from tf_ps.placement.store import Store
from tf_ps.rpc.listening import reserve_port

_START_SECONDS, _REPLACE_AFTER = 60, 10
# It ends when its standard input does, so also when this process is killed. Its scratch goes too.
_TIED_TO_INPUT = '''exec 3<&0; scratch=$1; shift
{ read -r _ <&3 || was_killed=yes; kill $$; [ -z "$was_killed" ] || rm -rf "$scratch"; } &
exec "$@"'''


class LocalEtcd:
    """It has a password, or any user of the machine could send the clients elsewhere.

    Attributes:
        environment: What its other clients need.
    """

    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        """It keeps its data under `parent`, or else in a temporary folder."""
        if (program := shutil.which("etcd")) is None:
            raise TableError(
                "Replicas need the program `etcd`, which is not on the PATH. Install Debian's "
                "etcd-server or conda-forge's etcd."
            )
        with ExitStack() as ending:
            scratch = ending.enter_context(tempfile.TemporaryDirectory(prefix="tf_ps-"))
            folder = Path(parent or scratch, "etcd").expanduser()
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not (password := folder / "password").exists():
                password.write_text(secrets.token_hex(16))
            self.environment = {USER: "root", PASSWORD: password.read_text()}
            held = [ending.enter_context(reserve_port("127.0.0.1")) for _ in range(2)]
            client, peer = (f"127.0.0.1:{each.getsockname()[1]}" for each in held)
            self.address = f"etcd://{client}"
            self.store = Store(self.address, self.environment)
            with (folder / "log").open("w") as log:
                self._process = subprocess.Popen(
                    [
                        "sh",
                        "-c",
                        _TIED_TO_INPUT,
                        "-",
                        scratch,
                        program,
                        *_flags(folder, client, peer),
                    ],
                    env={name: v for name, v in os.environ.items() if not name.startswith("ETCD")},
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            ending.callback(self._process.communicate, b"\n")
            self._await_start(folder / "log")
            self._ending = ending.pop_all()

    def server_numbers(self, count: int) -> list[int]:
        """Of the servers to start: those of the last run, if there was one."""
        found = self.store.read()
        names = set(found.servers) - set(found.cluster.drained)
        if found.HasField("cluster") and len(names) != count:
            raise ValueError(
                f"The cluster in this data directory has {len(names)} servers, not {count}. Start "
                "it with those, and then add or remove some."
            )
        return sorted(map(_number_of, names)) if found.HasField("cluster") else list(range(count))

    def unused_server_number(self) -> int:
        return max(map(_number_of, self.store.read().servers)) + 1

    def flags_of(self, server: int) -> list[str]:
        return [f"--etcd={self.address}", f"--name={name_of(server)}"]

    def create_cluster(self, replicas: int, partitions: int | None) -> None:
        """Of the servers that have started. That of the last run gets this many replicas."""
        if not (plan := self.store.read().cluster.plan):
            return admin.create(self.store, replicas, partitions, _REPLACE_AFTER)
        if partitions not in (None, len(plan)):
            raise ValueError(
                f"The cluster in this data directory has {len(plan)} partitions, not {partitions}."
            )
        admin.grow(self.store, [], replicas)

    def stop(self) -> None:
        self._ending.close()

    def _await_start(self, log: Path) -> None:
        anyone, deadline = Etcd(EtcdAddress.parse(self.address), {}), time.monotonic()
        while True:
            try:
                anyone.post("/kv/range", {"key": "AA=="})
                break
            except ServerUnavailableError:
                if self._process.poll() is not None or time.monotonic() > deadline + _START_SECONDS:
                    last = log.read_text(errors="replace").splitlines()[-1:]
                    raise TableError(f"etcd did not start. {''.join(last)}") from None
                time.sleep(0.02)
            except TableError:  # it has its password from an earlier run
                return
        if "root" not in anyone.post("/auth/user/list", {}).get("users", ()):
            anyone.post("/auth/user/add", {"name": "root", "password": self.environment[PASSWORD]})
        anyone.post("/auth/user/grant", {"user": "root", "role": "root"})
        anyone.post("/auth/enable", {})


def name_of(server: int) -> str:
    return f"server-{server}"


def _number_of(name: str) -> int:
    return int(name.rpartition("-")[2])


def _flags(folder: Path, client: str, peer: str) -> list[str]:
    return [
        f"--data-dir={folder / 'data'}",
        *(f"--{flag}-urls=http://{client}" for flag in ("listen-client", "advertise-client")),
        *(f"--{flag}-urls=http://{peer}" for flag in ("listen-peer", "initial-advertise-peer")),
        f"--initial-cluster=default=http://{peer}",
        "--auto-compaction-retention=1h",
        # A lone member has nobody to wait for, and the password is too long to be guessed.
        *("--heartbeat-interval=20", "--election-timeout=100", "--bcrypt-cost=4"),
    ]
