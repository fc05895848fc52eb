"""Folders, globs, compression, converters, workers' shares and folders split by time."""

import bz2
import gzip
import os
import threading
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.data.logs import NUMBERED, numbered, numbers_of, parse, refusal, write
from tests.object_store import object_store  # noqa: F401
from tf_ps import data
from tf_ps.data.passes import Passes
from tf_ps.storage.filesystem import resolve


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(["a/0000/part-0", "a/0000/part-1", "a/0005/part-0", "b[1]"], 1):
        numbered(tmp_path / name, [number])
    for name in ["a/0000/_SUCCESS", "a/0000/to.hadoop.done", "a/.part-0.crc", "a/_temporary/x"]:
        write(tmp_path / name, "not data")
    return tmp_path


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ([""], [1, 2, 3, 4]),
        (["a/*/part-0"], [1, 3]),
        (["a/000[05]/*"], [1, 2, 3]),
        (["**/part-1"], [2]),
        (["a/*"], [1, 2, 3]),
        (["b[1]"], [4]),
        (["a/0005", "a", "a/../a/0000/part-0"], [3, 1, 2]),
    ],
)
def test_folders_and_globs_give_each_data_file_once(folder, paths, expected):
    assert numbers_of(parse([f"{folder}/{path}" for path in paths])) == expected
    assert numbers_of(parse([f"file://{folder}/{path}" for path in paths])) == expected


def test_missing_or_unreadable_input_is_named(folder):
    (folder / "empty").mkdir()
    os.mkfifo(folder / "pipe")
    assert refusal(folder / "gone") == f"{folder}/gone not found."
    assert "No file matches" in refusal(folder / "*.csv")
    assert "holds no data files" in refusal(folder / "empty")
    assert "is a pipe" in refusal(folder / "pipe")
    assert "unknown scheme" in refusal("ftp://localhost/log")
    assert "No files" in refusal([])


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, lambda text: pa.compress(text, "zstd", asbytes=True)]
)
def test_compressed_file_is_read_whole_or_refused(tmp_path, small_blocks, compress):
    half = compress(numbered(tmp_path / "plain", range(1, 501)).read_bytes())
    path, progress = write(tmp_path / "log", half * 2), data.Progress()
    assert numbers_of(parse(path, progress=progress)) == [*range(1, 501)] * 2
    assert progress.bytes_read == progress.total_bytes == len(half) * 2
    assert f"Cannot read {path}" in refusal(write(path, (half * 2)[:-9]), NUMBERED)


@pytest.mark.parametrize(("files", "workers"), [(1, 3), (2, 5), (4, 2), (5, 3)])
def test_workers_read_each_example_once_in_even_shares(tmp_path, small_blocks, files, workers):
    paths = [numbered(tmp_path / str(i), range(100 * i + 1, 100 * i + 101)) for i in range(files)]
    shares = [
        numbers_of(parse(paths[:: (-1) ** worker], worker=worker, workers=workers))
        for worker in range(workers)
    ]
    assert sorted(n for share in shares for n in share) == list(range(1, 100 * files + 1))
    assert max(map(len, shares)) - min(map(len, shares)) < workers


def test_converter_gets_the_content_and_never_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "'\"; touch hacked; $(touch hacked)", gzip.compress(b"1 5\n0 6\n"))
    result = parse(path, pipe_command="""awk '{print "click:" $1, "n:" $2}'""")
    assert (numbers_of(result), result["label"]) == ([5, 6], [[1], [0]])
    assert not (tmp_path / "hacked").exists()


def test_converters_run_side_by_side_and_keep_the_order(tmp_path):
    paths = [numbered(tmp_path / f"log{i}", [i]) for i in (1, 2, 3)]
    (tmp_path / "started").mkdir()
    meet = f"""cd '{tmp_path}/started'; touch $$
        for _ in $(seq 600); do [ $(ls | wc -l) = 3 ] && exec cat; sleep 0.05; done; exit 1"""
    assert numbers_of(parse(paths, NUMBERED, pipe_command=meet)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cat; printf half; seq 100000 >&2; exit 3", ["status 3", "99999\n100000"]),
        ("no_such_converter | cat", ["status 127", "no_such_converter"]),
        ("kill -9 $$", ["signal 9"]),
        ("echo nonsense", ["converted line 1"]),
    ],
)
def test_failed_converter_stops_the_job(tmp_path, command, expected):
    path = numbered(tmp_path / "log", [1])
    message = refusal(path, NUMBERED, pipe_command=command)
    assert all(part in message for part in [str(path), *expected]) and len(message) < 3000


def test_converter_may_stop_reading_early(tmp_path):
    path = numbered(tmp_path / "log", range(1, 50_000))
    assert numbers_of(parse(path, NUMBERED, pipe_command="cat | head -2")) == [1, 2]


def test_converter_is_ended_with_an_abandoned_pass(tmp_path):
    command = f"echo $$ > '{tmp_path}/pid'; exec yes 'click:1 n:1'"
    passes = Passes(numbered(tmp_path / "log", [1]), NUMBERED, pipe_command=command)
    reading = passes.read(passes.next_random(), mix=False)
    next(reading)
    reading.close()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_time_folders():
    start, stop = datetime(2024, 2, 29, 23, 40), datetime(2024, 3, 1, 0, 11)
    assert data.time_folders("s3://logs", start, stop, minutes=15) == [
        "s3://logs/20240229/2340",
        "s3://logs/20240229/2355",
        "s3://logs/20240301/0010",
    ]
    hourly = data.time_folders("%d", start, stop, minutes=5, template="day=%d/%H")
    assert hourly == ["%d/day=29/23", "%d/day=01/00"]
    assert data.time_folders("logs", start, start, minutes=5) == []


def test_waiting_ends_when_every_marker_is_there(folder):
    folders = [folder / "a/0000", folder / "a/0010"]
    with pytest.raises(TimeoutError, match="0010/_SUCCESS"):
        data.wait_for_marker(folders, timeout=0.02)
    threading.Timer(0.05, write, [folders[1] / "_SUCCESS", ""]).start()
    data.wait_for_marker(folders, timeout=60, poll_seconds=0.01)
    assert (folders[1] / "_SUCCESS").exists()


@pytest.mark.slow
def test_object_store(object_store):  # noqa: F811
    url, options = f"{object_store.url}/clicks", object_store.options
    filesystem, root = resolve(url, options)
    files = {
        "1/a#1.gz": gzip.compress(b"click,n\n1,1\n"),
        "1/_SUCCESS": b"",
        "2/b": b"n,click\n2,0",
    }
    for name, content in files.items():
        with filesystem.open_output_stream(f"{root}/{name}", compression=None) as file:
            file.write(content)
    table = pa.table({"n": [3], "click": [1]})
    pyarrow.parquet.write_table(table, f"{root}/3/c", filesystem=filesystem)
    for paths in (url, url + "/", url + "/*/[a-c]*"):
        assert parse(paths, storage_options=options)["label"] == [[1], [0], [1]]
    data.wait_for_marker(url + "/1", timeout=0, storage_options=options)
    assert refusal(url + "/4", storage_options=options) == f"{url}/4 not found."
    with pytest.raises(ValueError, match="storage options"):
        resolve(url, {**options, "endpoint": "misspelt"})
