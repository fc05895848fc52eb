import ctypes
import hashlib
import json
from pathlib import Path

import pytest
from pyarrow import fs

import tf_ps
from tests.storage.places import FAILURES
from tf_ps.data.io.files import list_files
from tf_ps.online.input.sources import Folders
from tf_ps.releases.artefact import Artefact
from tf_ps.releases.store import Store
from tf_ps.server.wal.directory import Directory
from tf_ps.storage import files, filesystem, json_text
from tf_ps.storage.filesystem import resolve
from tf_ps.storage.replacing import check_writable, replacing

LOGS = ["0501/00/a.csv", "0501/01/b.csv", "0502/00/deep/c.csv", "top.csv"]


def replace(place, data):
    with replacing(f"{place.url}/file", place.options) as file:
        file.write(data)


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_call_leaves_the_old_file_or_the_new(place, failure):
    for attempt in place.each_failure(failure):
        replace(place, b"old")
        is_written = attempt(lambda: replace(place, b"new"))
        found = files.read(f"{place.url}/file", place.options)
        assert found == b"new" or (found == b"old" and not is_written)
        assert "file" in place.names()


def test_a_file_that_goes_out_in_pieces_is_whole(place):
    pieces = [bytes([n]) * (7 << 20) for n in range(3)]
    place.write("file", b"old")
    with files.create(path := f"{place.url}/file", place.options) as file:
        for piece in pieces:
            file.write(piece)
    assert file.sha256 == hashlib.sha256(b"".join(pieces)).hexdigest()
    files.verify(path, file.size, file.sha256, place.options)


def test_an_interrupt_or_a_check_leaves_the_file_as_it_is(place):
    replace(place, b"old")
    check_writable(f"{place.url}/file", place.options)
    with pytest.raises(KeyboardInterrupt), replacing(f"{place.url}/file", place.options):
        raise KeyboardInterrupt
    assert place.contents() == {"file": b"old"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("", LOGS), ("*", LOGS), ("05*/00", LOGS[::2]), ("*/*/*.csv", LOGS[:2]), ("**/c*", LOGS[2:3])],
)
def test_globs_and_folders_give_all_their_files_or_an_error(place, pattern, expected):
    for name in (*LOGS, "0501/00/_SUCCESS", "0501/_tmp/d.csv"):
        place.write(name)

    def check():
        found = list_files(f"{place.url}/{pattern}", place.options)
        assert [source.name for source in found] == [f"{place.url}/{name}" for name in expected]

    check()
    for attempt in place.each_failure("refused"):
        attempt(check)


@pytest.mark.parametrize("failure", ["refused", "outage"])
def test_no_failed_call_makes_a_pass_seem_empty_or_late(place, failure):
    for name in ("0000/a.csv", "0000/_SUCCESS"):
        place.write(name)
    folders = Folders(place.url, storage_options=place.options)

    def check():
        assert folders.files_in(f"{place.url}/0000") == [f"{place.url}/0000/a.csv"]

    for attempt in place.each_failure(failure):
        attempt(check)


@pytest.mark.parametrize(
    ("authority", "name"),
    [
        ("NameService1", "hdfs://NameService1"),
        ("Me@Prod-NN:8020", "hdfs://Prod-NN"),
        ("", "default"),
    ],
)
def test_an_hdfs_name_service_keeps_its_spelling(libhdfs, authority, name):
    assert resolve(f"hdfs://{authority}/a")[1] == "/a"
    assert (ctypes.c_char * 256).in_dll(libhdfs, "name_node").value.decode() == name


def test_a_buckets_region_is_looked_up_once_unless_a_region_or_endpoint_is_given(monkeypatch):
    def look_up(bucket):
        asked.append(bucket)
        if bucket == "absent":
            raise OSError("Bucket 'absent' not found")
        return "eu-north-1"

    def region(bucket, **options):  # no request is made
        return resolve(f"s3://{bucket}/a", {"access_key": "a", "secret_key": "b", **options})[
            0
        ].region

    asked = []
    filesystem._region_of.cache_clear()
    monkeypatch.setattr(fs, "resolve_s3_region", look_up)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in filesystem._S3_PLACE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert region("logs") == region("logs") == "eu-north-1"
    assert region("absent") != "eu-north-1"
    assert region("other", region="us-west-2") == "us-west-2"
    region("other", endpoint_override="127.0.0.1:9")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    region("other")
    assert asked == ["logs", "absent"]
    filesystem._region_of.cache_clear()


def test_a_data_directory_has_one_server_among_nfs_hosts(tmp_path, nfs):
    first = Directory(tmp_path)
    with pytest.raises(tf_ps.TableError, match="Another server is using"):
        Directory(tmp_path)
    first.close()
    Directory(tmp_path).close()


def test_json_is_read_up_to_its_limits():
    deepest = '[{"a":' * 100 + "1" + "}]" * 100
    assert json_text.parse_json(deepest) == json.loads(deepest)
    with pytest.raises(ValueError, match="limit of 200 levels"):
        json_text.parse_json(f"[{deepest}]")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("_manifest.json", tf_ps.Table.open),
        ("format.json", Directory),
        ("_online.json", lambda path: Artefact(Store(path, None))),
    ],
)
def test_a_nested_or_huge_file_is_refused_by_name(tmp_path, name, read):
    path = Path(tmp_path, name)
    path.write_text("[" * 100_000)
    with pytest.raises(tf_ps.TableError, match=f"{name} is damaged.*limit of 200 levels"):
        read(tmp_path)
    with path.open("w") as file:
        file.truncate(1 << 40)
    with pytest.raises(tf_ps.TableError, match=f"{name} is damaged.*limit of 64 MiB"):
        read(tmp_path)
    path.unlink()
