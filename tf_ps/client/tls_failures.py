"""Tells why TLS between a client and a server does not work."""

import ssl

from tf_ps.rpc.addresses import split_address
from tf_ps.rpc.credentials import TLS_CA

CA_SETTING = f"`tls_ca` or {TLS_CA}"

_HANDSHAKE_SECONDS = 1.0
# gRPC gives the cause only in words. The first that match count.
_ADVICE = {
    "certificate has expired": "A certificate has expired. Renew it, and restart the server.",
    "certificate is not yet valid": "A certificate is not valid yet. Check the machines' clocks.",
    "certificate_verify_failed": (
        f"The server's certificate must be valid, and signed by an authority in {CA_SETTING}."
    ),
    "verification check failed": (
        "The server's certificate must have the very host of this address in its subjectAltName."
    ),
    "wrong_version_number": (
        f"The server has no TLS. Give it --tls-cert and --tls-key, or leave out {CA_SETTING}."
    ),
}
_HANG_UPS = ("socket closed", "connection reset")


def advice_on_handshake(details: str) -> str | None:
    """None unless gRPC's `details` are those of a handshake that would fail again."""
    return next((advice for words, advice in _ADVICE.items() if words in details.lower()), None)


def hung_up_for_lack_of_tls(address: str, details: str) -> bool:
    """A proxy whose server is away hangs up on a plain client too, so this tries a handshake."""
    if not any(words in details.lower() for words in _HANG_UPS):
        return False
    try:
        ssl.get_server_certificate(split_address(address), timeout=_HANDSHAKE_SECONDS)
    except OSError:
        return False
    return True
