"""Who may do what on a server, and what its callers show it and trust it by."""

import enum
import hashlib
import os
import re
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

TOKEN, READ_TOKEN, TLS_CA = "TF_PS_TOKEN", "TF_PS_READ_TOKEN", "TF_PS_TLS_CA"


class Right(enum.IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2


class Denied(Exception):
    def __init__(self, right: Right, action: str) -> None:
        self.right = right
        super().__init__(
            f"This token is read-only, and {action} needs one that may write."
            if right
            else f"This server needs a valid token. Set {TOKEN} or {TOKEN}_FILE, or pass `token`."
        )


def check_token(token: object, source: str) -> str:
    """No message shows the token."""
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,1024}", token.strip()):
        raise ValueError(
            f"{source} must hold a token: printable ASCII without spaces, such as the output of "
            "`openssl rand -hex 32`."
        )
    return token.strip()


def read_file(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise OSError(f"Cannot read {what}: {error.strerror}.") from None


def find_tokens(
    variable: str, file: str | None = None, environment: Mapping[str, str] = os.environ
) -> list[str]:
    """From `file`, one a line; or else the variable's own; or else from its `_FILE` twin."""
    if file is None and variable in environment:  # an empty one is a mistake, not "no token"
        return [check_token(environment[variable], variable)]
    if (file := environment.get(f"{variable}_FILE") if file is None else file) is None:
        return []
    # Without its name, which a slip may have made the token itself.
    lines = read_file(file, "the token file").decode("utf-8-sig", "replace").splitlines()
    return [check_token(line, file) for line in [s for s in lines if s.strip()] or [""]]


class Tokens:
    def __init__(self, write: Iterable[str] = (), read: Iterable[str] = ()) -> None:
        # By digest, so that the time of a lookup tells nothing about a token.
        writers, readers = set(map(_digest, write)), set(map(_digest, read))
        if writers & readers:
            raise ValueError("One token is given both as read-only and as read-write.")
        self._rights = dict.fromkeys(readers, Right.READ) | dict.fromkeys(writers, Right.WRITE)

    def __bool__(self) -> bool:
        return bool(self._rights)

    def right_of(self, authorization: str) -> Right:
        if not self._rights:
            return Right.WRITE
        scheme, _, token = authorization.partition(" ")
        known = scheme.lower() == "bearer"
        return self._rights.get(_digest(token), Right.NONE) if known else Right.NONE


@dataclass(frozen=True)
class Certificate:
    """The paths of a PEM certificate chain and of its private key."""

    chain: str
    key: str

    @property
    def paths(self) -> tuple[str, str]:
        return os.path.expanduser(self.chain), os.path.expanduser(self.key)

    def context(self) -> ssl.SSLContext:
        """Also finds what gRPC would report only as a port that cannot be bound."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(*self.paths, password="")
        except OSError as error:
            raise ValueError(
                f"{self.chain} and {self.key} must be a PEM certificate and its unencrypted "
                f"private key: {error.strerror}."
            ) from None
        return context


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    authorities: bytes | None = field(default=None, repr=False)  # PEM. None: no TLS

    @classmethod
    def find(
        cls, token: str | None = None, tls_ca: str | os.PathLike[str] | None = None
    ) -> "Credentials":
        """What is not given comes from the environment."""
        token = token_of_environment() if token is None else check_token(token, "`token`")
        if (tls_ca := os.environ.get(TLS_CA) if tls_ca is None else tls_ca) is None:
            return cls(token)
        authorities = read_file(tls_ca, f"the certificate authority {os.fspath(tls_ca)!r}")
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(os.path.expanduser(tls_ca))
        except ssl.SSLError:
            raise ValueError(f"{tls_ca} holds no PEM certificate.") from None
        return cls(token, authorities)

    @property
    def metadata(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.token}"} if self.token else {}


def token_of_environment() -> str | None:
    return next(iter(find_tokens(TOKEN)), None)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
