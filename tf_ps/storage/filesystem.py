"""Finds the `pyarrow.fs` file system that a path or URL names."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

from pyarrow import fs

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_S3_PLACE_OPTIONS = ("region", "endpoint_override", "proxy_options")
_S3_PLACE_VARIABLES = (
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
)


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
            return fs.S3FileSystem(**_with_region(host, options or {})), rest.rstrip("/")
        # Imported here, since a build of pyarrow may lack either.
        if scheme in ("gs", "gcs"):
            from tf_ps.storage.gcs import Gcs

            return Gcs(**(options or {})), rest.rstrip("/")
        if scheme in ("hdfs", "viewfs"):
            from tf_ps.storage.hdfs import Hdfs

            arguments = {**_name_node(scheme, host), **(options or {})}
            return Hdfs(**arguments), "/" + inside.rstrip("/")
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


def has_folders(filesystem: fs.FileSystem) -> bool:
    """An object store has none, and cannot rename."""
    return filesystem.type_name in ("local", "hdfs")


def put_in_place(filesystem: fs.FileSystem, draft: str, target: str) -> None:
    """Fails if the draft has been deleted meanwhile."""
    if has_folders(filesystem):
        filesystem.move(draft, target)
        return
    filesystem.copy_file(draft, target)
    with suppress(OSError):  # a bucket may allow no deletion, and the file is in place
        filesystem.delete_file(draft)


def remove_if_empty(filesystem: fs.FileSystem, folder: str) -> None:
    if filesystem.type_name == "local":
        with suppress(OSError):  # in one step, so a file that has just arrived is safe
            os.rmdir(folder)
        return
    is_bucket = "/" not in folder
    if is_bucket or filesystem.get_file_info(folder).type != fs.FileType.Directory:
        return
    # An object store can list a folder for a while after its last object has gone.
    with suppress(FileNotFoundError):
        if not filesystem.get_file_info(fs.FileSelector(folder, allow_not_found=True)):
            filesystem.delete_dir(folder)


def _with_region(bucket: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """pyarrow does not follow S3's redirection to a bucket's own region."""
    if any(map(options.get, _S3_PLACE_OPTIONS)) or any(map(os.environ.get, _S3_PLACE_VARIABLES)):
        return options
    try:
        return {**options, "region": _region_of(bucket)}
    except (OSError, ValueError):  # the request itself will say what is wrong, if anything
        return options


@cache
def _region_of(bucket: str) -> str:
    return fs.resolve_s3_region(bucket)


def _name_node(scheme: str, authority: str) -> dict[str, Any]:
    parts = urlsplit(f"//{authority}")
    # Not `parts.hostname`, which is in lower case: Hadoop looks a name service up as it is spelt.
    name = re.sub(r":\d*$", "", authority.rpartition("@")[2])
    # "default" and port 0 leave the choice to Hadoop's own configuration.
    host = f"{scheme}://{name}" if name else "default"
    return {"host": host, "port": parts.port or 0, "user": parts.username}
