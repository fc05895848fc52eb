"""A cluster's keys in etcd, as protos/replication.proto lists them."""

import os
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf import json_format

from tf_ps.errors import TableError
from tf_ps.placement.etcd import Etcd, EtcdAddress
from tf_ps.protos import replication_pb2 as rb

VERSION = 1

Record = TypeVar("Record", rb.Cluster, rb.Group)
_KINDS = {"cluster": rb.Cluster, "partitions": rb.Group, "servers": rb.Server}


class Store:
    """Thread-safe. Its calls raise ServerUnavailableError while etcd is away."""

    def __init__(self, address: str, environment: Mapping[str, str] = os.environ) -> None:
        self.address = EtcdAddress.parse(address)
        self._etcd = Etcd(self.address, environment)
        self._prefix = f"/tf_ps/{self.address.cluster}/"
        self._parsed: dict[str, Any] = {}  # by their text, the values of the last reading

    def read(self) -> rb.ClusterMap:
        """It has every change that was made before the call."""
        span = {"key": _packed(self._prefix), "range_end": _packed(self._prefix[:-1] + "0")}
        answer = self._etcd.post("/kv/range", span)
        found = rb.ClusterMap(revision=int(answer["header"]["revision"]))
        parsed, alive = {}, set()
        for item in answer.get("kvs", ()):
            kind, _, name = b64decode(item["key"]).decode()[len(self._prefix) :].partition("/")
            if kind == "alive":
                alive.add(name)
            if kind not in _KINDS:
                continue
            text = item.get("value", "")
            value = parsed[text] = self._parsed.get(text) or self._parse(kind, name, text)
            if kind == "servers":
                found.servers[name].CopyFrom(value)
            else:
                record = found.cluster if kind == "cluster" else found.groups[value.partition]
                record.CopyFrom(value)
                record.revision = int(item["mod_revision"])
        for name in alive & set(found.servers):
            found.servers[name].is_alive = True
        if found.cluster.version > VERSION:
            raise TableError(
                f"Cluster '{self.address.cluster}' is of version {found.cluster.version}, and this "
                f"tf_ps knows up to version {VERSION}. Use the release that made it."
            )
        self._parsed = parsed
        return found

    def swap(self, record: Record) -> Record | None:
        """Stores it unless its key has changed since its `revision`, which is 0 for a new one."""
        name = f"partitions/{record.partition}" if isinstance(record, rb.Group) else "cluster"
        stored = type(record)()
        stored.CopyFrom(record)
        stored.revision = 0
        put = self._put(name, stored)
        same = {"key": put["key"], "target": "MOD", "mod_revision": record.revision}
        answer = self._etcd.post("/kv/txn", {"compare": [same], "success": [{"request_put": put}]})
        stored.revision = int(answer["header"]["revision"])
        return stored if answer.get("succeeded") else None

    def register(self, name: str, server: rb.Server) -> int:
        """Returns the revision."""
        answer = self._etcd.post("/kv/put", self._put(f"servers/{name}", server))
        return int(answer["header"]["revision"])

    def withdraw(self, name: str) -> None:
        """Of a server, unless the cluster has been created."""
        keys = [_packed(f"{self._prefix}{kind}/{name}") for kind in ("servers", "alive")]
        is_absent = {"key": _packed(f"{self._prefix}cluster"), "target": "MOD", "mod_revision": 0}
        deletions = [{"request_delete_range": {"key": key}} for key in keys]
        self._etcd.post("/kv/txn", {"compare": [is_absent], "success": deletions})

    def declare_alive(self, name: str, seconds: int) -> str:
        """Returns the lease, for `renew`."""
        lease = self._etcd.post("/lease/grant", {"TTL": seconds})["ID"]
        self._etcd.post("/kv/put", {"key": _packed(f"{self._prefix}alive/{name}"), "lease": lease})
        return lease

    def renew(self, lease: str) -> bool:
        """False if it has expired."""
        return "TTL" in self._etcd.post("/lease/keepalive", {"ID": lease}).get("result", ())

    def _put(self, name: str, value: Any) -> dict[str, str]:
        text = json_format.MessageToJson(value, preserving_proto_field_name=True, indent=None)
        return {"key": _packed(self._prefix + name), "value": _packed(text)}

    def _parse(self, kind: str, name: str, text: str) -> Any:
        try:
            return json_format.Parse(b64decode(text), _KINDS[kind](), ignore_unknown_fields=True)
        except (json_format.ParseError, ValueError) as error:
            key = f"{self._prefix}{kind}/{name}".rstrip("/")
            raise TableError(f"etcd's key {key} is damaged: {error}") from None


def _packed(text: str) -> str:
    return b64encode(text.encode()).decode()
