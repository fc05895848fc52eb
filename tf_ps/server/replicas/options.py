"""The flags of a server under etcd."""

import re
from dataclasses import dataclass

from tf_ps import _native
from tf_ps.placement.etcd import EtcdAddress
from tf_ps.rpc.addresses import is_loopback, split_address
from tf_ps.rpc.credentials import Credentials


@dataclass(frozen=True)
class NodeOptions:
    etcd: str
    credentials: Credentials  # for the other servers
    name: str | None
    advertise: str | None
    data_dir: str | None
    sync: bool
    insecure: bool

    def __post_init__(self) -> None:
        address = EtcdAddress.parse(self.etcd)
        is_local = all(is_loopback(host) for host, _ in address.members)
        if not (address.has_tls or is_local or self.insecure):
            raise ValueError(
                "Whoever can alter the traffic with etcd can send this server's rows elsewhere. "
                "Use etcds://, or add --insecure if the network is trusted."
            )
        if self.name is not None and not re.fullmatch(r"\w[\w.:-]{0,127}", self.name, re.ASCII):
            raise ValueError(f"--name takes letters, digits and '_.:-', but is {self.name!r}.")
        if self.advertise is not None and not split_address(self.advertise)[1]:
            raise ValueError("--advertise needs the port that the server listens on, not 0.")
        if self.credentials.authorities and not _native.has_tls():
            raise ValueError(
                "TLS between servers needs OpenSSL 3 or 1.1.1, and there is none here."
            )
