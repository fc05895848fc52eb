"""Calls to etcd, at whichever of its members answers."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.rpc.addresses import split_address
from tf_ps.rpc.credentials import find_tokens

USER, PASSWORD = "TF_PS_ETCD_USER", "TF_PS_ETCD_PASSWORD"
CA, CERT, KEY = "TF_PS_ETCD_CA", "TF_PS_ETCD_CERT", "TF_PS_ETCD_KEY"
_SECONDS = 2.0  # for one member to answer
_ADDRESS = re.compile(r"(etcds?)://([^/@]+)(?:/([\w.-]*))?", re.ASCII)


def is_etcd_address(text: str) -> bool:
    return text.startswith(("etcd:/", "etcds:/"))


@dataclass(frozen=True)
class EtcdAddress:
    members: tuple[tuple[str, int], ...]
    has_tls: bool
    cluster: str

    @classmethod
    def parse(cls, text: str) -> "EtcdAddress":
        if "@" in text:  # not quoted, since it may hold a password
            raise ValueError(f"etcd's address takes no user. Set {USER} and {PASSWORD}.")
        if not (match := _ADDRESS.fullmatch(text)):
            raise ValueError(
                "etcd's address is etcd://HOST:PORT,HOST:PORT/NAME, or etcds:// with TLS, where "
                f"NAME is the cluster's and may be left out. This one is {text!r}."
            )
        members = tuple(split_address(each.strip()) for each in match[2].split(","))
        return cls(members, match[1] == "etcds", match[3] or "default")


class Etcd:
    """Thread-safe. Credentials come from `environment`."""

    def __init__(self, address: EtcdAddress, environment: Mapping[str, str] = os.environ) -> None:
        try:
            import etcd3gw
        except ImportError:
            raise TableError("etcd's client is not installed: pip install 'tf-ps[etcd]'") from None

        try:
            self._user, passwords = environment.get(USER), find_tokens(PASSWORD, None, environment)
        except OSError as error:
            cause = str(error).partition(": ")[2]
            raise OSError(f"Cannot read the file that {PASSWORD}_FILE names: {cause}") from None
        if bool(self._user) != bool(passwords) or (CERT in environment) != (KEY in environment):
            raise ValueError(f"{USER} goes with {PASSWORD}, and {CERT} with {KEY}.")
        self._password = next(iter(passwords), "")
        for name in (CA, CERT, KEY):
            if name in environment and not os.path.isfile(environment[name]):
                raise ValueError(f"{name} names {environment[name]!r}, which is not a file.")
        ca, key, cert = (environment.get(name) for name in (CA, KEY, CERT))
        scheme = "https" if address.has_tls else "http"
        self._clients = [
            etcd3gw.Etcd3Client(
                host, port, scheme, ca, key, cert, timeout=_SECONDS, api_path="/v3/"
            )
            for host, port in address.members
        ]
        for client in self._clients:
            client.session.trust_env = False  # a proxy of the environment must not get the password
        self._first, self._address = 0, address

    def post(self, path: str, request: dict[str, Any]) -> Any:
        """A call of etcd's JSON gateway. It may be made twice, and may be made though it raises."""
        from etcd3gw import exceptions

        first, count = self._first, len(self._clients)
        for index in range(first, first + count):
            client = self._clients[index % count]
            try:
                answer = self._post_as_user(client, path, request)
            except (
                exceptions.ConnectionFailedError,
                exceptions.ConnectionTimeoutError,
                exceptions.InternalServerError,
                OSError,  # all that `requests` raises
            ) as error:
                cause = _cause_of(error)
                continue
            except exceptions.Etcd3Exception as error:
                raise TableError(
                    f"etcd at {client.base_url} refuses: {_cause_of(error)}. {USER} "
                    f"({self._user or 'not set'}) and {PASSWORD} must be of a user who may read "
                    f"and write /tf_ps/{self._address.cluster}/."
                ) from None
            self._first = index % count
            return answer
        raise ServerUnavailableError(
            f"etcd does not answer at {client.base_url} ({cause}). Check the port, and that the "
            "address begins with etcds:// if it has TLS and etcd:// if not."
        )

    def _post_as_user(self, client: Any, path: str, request: dict[str, Any]) -> Any:
        from etcd3gw.exceptions import ConnectionFailedError, ConnectionTimeoutError, Etcd3Exception

        headers = client.session.headers
        try:
            if "Authorization" in headers or not self._user:
                return client.post(client.get_url(path), json=request)
        except (ConnectionFailedError, ConnectionTimeoutError):
            raise
        except Etcd3Exception:  # a token expires, and does not outlast a restart of etcd
            if not self._user:
                raise
        login = {"name": self._user, "password": self._password}
        url = client.get_url("/auth/authenticate")
        token = client.post(url, json=login, headers={"Authorization": None})["token"]
        headers["Authorization"] = token
        return client.post(client.get_url(path), json=request)


def _cause_of(error: BaseException) -> str:
    """etcd's own words, or else those of the first error in the chain."""
    with suppress(ValueError, KeyError, TypeError):
        return json.loads(getattr(error, "detail_text", ""))["message"].removeprefix("etcdserver: ")
    while error.__context__:
        error = error.__context__
    said = getattr(error, "strerror", None) or getattr(error, "detail_text", None) or str(error)
    return said.strip() if said.strip().isprintable() else "it is not etcd"
