"""What a client shows its servers, and what it trusts them by."""

import os
import ssl
from dataclasses import dataclass, field

from tf_ps.rpc.credentials import TOKEN, check_token, find_tokens, read_file

TLS_CA = "TF_PS_TLS_CA"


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


def token_of_environment() -> str | None:
    return next(iter(find_tokens(TOKEN)), None)
