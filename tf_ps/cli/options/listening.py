"""The flags that the table server and the prediction server share."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from tf_ps.rpc.credentials import Certificate, Tokens


def size(value: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", str(value).upper())
    count = match and int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
    if not count or count >= 2**63:
        raise click.BadParameter(f"{value!r} is not a size such as 4096, 512M or 1.5G.")
    return count


def port_or_off(value: str) -> int | None:
    if value == "off":
        return None
    if not re.fullmatch(r"[0-9]{1,5}", value) or int(value) > 65535:
        raise click.BadParameter(f"{value!r} is neither a port nor `off`.")
    return int(value)


def security_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option(
            "--token-file",
            metavar="FILE",
            help="Read-write tokens, one a line.  [default: TF_PS_TOKEN, or TF_PS_TOKEN_FILE]",
        ),
        click.option(
            "--read-token-file",
            metavar="FILE",
            help="Read-only tokens.  [default: TF_PS_READ_TOKEN, or TF_PS_READ_TOKEN_FILE]",
        ),
        click.option(
            "--tls-cert", metavar="FILE", envvar="TF_PS_TLS_CERT", show_envvar=True, help="PEM."
        ),
        click.option(
            "--tls-key", metavar="FILE", envvar="TF_PS_TLS_KEY", show_envvar=True, help="PEM."
        ),
        click.option(
            "--insecure", is_flag=True, help="Listen beyond loopback without both TLS and a token."
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def tokens_of(token_file: str | None, read_token_file: str | None) -> "Tokens":
    from tf_ps.rpc.credentials import READ_TOKEN, TOKEN, Tokens, find_tokens

    return Tokens(find_tokens(TOKEN, token_file), find_tokens(READ_TOKEN, read_token_file))


def certificate_of(tls_cert: str | None, tls_key: str | None) -> "Certificate | None":
    from tf_ps.rpc.credentials import Certificate

    if (tls_cert is None) != (tls_key is None):
        raise click.UsageError("--tls-cert and --tls-key go together.")
    return None if tls_cert is None or tls_key is None else Certificate(tls_cert, tls_key)
