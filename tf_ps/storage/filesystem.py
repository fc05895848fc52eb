"""Finds the `pyarrow.fs` file system that a path or URL names."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from pyarrow import fs

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)


def is_url(path: str) -> bool:
    return _URL.fullmatch(path) is not None


def resolve(
    path: str | os.PathLike[str], options: Mapping[str, Any] | None = None
) -> tuple[fs.FileSystem, str]:
    """The file system of `path`, and the path within it.

    `options` are the arguments of pyarrow's S3FileSystem, GcsFileSystem or HadoopFileSystem. Local
    paths ignore them, so that one job can mix local and remote files.
    """
    text = os.fspath(path)
    url = _URL.fullmatch(text)
    if url is None:
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
    # Split by hand: in an object's name, `?`, `#` and `%` are ordinary characters.
    scheme, rest = url[1].lower(), url[2]
    host, _, inside = rest.partition("/")
    if scheme == "file":
        if host not in ("", "localhost"):
            raise ValueError(f"{text} names the host {host!r}. Write a local path as file:///path.")
        return fs.LocalFileSystem(), os.path.abspath("/" + unquote(inside))
    try:
        if scheme in ("s3", "s3a"):
            return fs.S3FileSystem(**(options or {})), rest.rstrip("/")
        if scheme in ("gs", "gcs"):
            return fs.GcsFileSystem(**(options or {})), rest.rstrip("/")
        if scheme in ("hdfs", "viewfs"):
            arguments = {**_name_node(scheme, host), **(options or {})}
            return fs.HadoopFileSystem(**arguments), "/" + inside.rstrip("/")
    except TypeError as error:
        raise ValueError(f"The storage options do not suit {text}: {error}.") from None
    except ImportError as error:
        raise OSError(f"Cannot open {text}: {error}") from None
    except OSError as error:
        needs = " HDFS needs Java, libhdfs, HADOOP_HOME and CLASSPATH." if "hdfs" in scheme else ""
        raise OSError(f"Cannot open {text}: {error}.{needs}") from None
    raise ValueError(
        f"{text} has the unknown scheme {scheme}://. Use a local path, s3://, gs:// or hdfs://."
    )


def _name_node(scheme: str, authority: str) -> dict[str, Any]:
    parts = urlsplit(f"//{authority}")
    # "default" and port 0 leave the choice to Hadoop's own configuration.
    host = f"{scheme}://{parts.hostname}" if parts.hostname else "default"
    return {"host": host, "port": parts.port or 0, "user": parts.username}
