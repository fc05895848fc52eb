"""Without labels, each example of a file comes out once, also one that has no values."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.logs import key, parse, write
from tests.support import run_cli
from tf_ps import data
from tf_ps.data import Column, Layout


def table_layout(*names, header=True):
    return Layout("csv", (Column("click", "label"), *map(Column, names)), header=header)


def ids_of(path, layout, **options):
    return parse(path, layout, labels=False, **options)["ids"]


@settings(max_examples=60)
@given(
    cells=st.lists(st.sampled_from(["", "", " ", "x", "7"]), min_size=3, max_size=12),
    width=st.integers(1, 3),
    repeats=st.sampled_from([1, 150]),
    delimiter=st.sampled_from(",\t;"),
    quote=st.sampled_from(["", '"']),
    end=st.sampled_from(["\n", "\r\n"]),
    header=st.booleans(),
)
def test_each_row_of_a_table_is_an_example(
    tmp_path, small_blocks, cells, width, repeats, delimiter, quote, end, header
):
    names = ["a", "b", "c"][:width]
    rows = list(zip(*[iter(cells)] * width, strict=False)) * repeats
    lines = [delimiter.join(quote + c + quote for c in row) for row in [names] * header + rows]
    path = write(tmp_path / "log", end.join(lines) + end)
    keys = {(n, c): key(n, c) if c.strip() else 0 for n in names for c in set(cells)}
    expected = [[keys[pair] for pair in zip(names, row, strict=True)] for row in rows]
    assert ids_of(path, table_layout(*names, header=header)) == expected


@pytest.mark.parametrize(
    ("text", "examples", "said"),
    [
        ("a,b\n1,2\n,\n3,4\n", 3, "line 3 has no values. Such rows are read as examples"),
        ("a,b\n1,2\n\n \n3,4\n\n", 2, ""),
        ("a,b\n1,2\n,,\n3,4\n", 2, "lack the fields"),
        ("Title,\n,\na,b\n1,2\n", 1, ""),
        ("click,a,b\n0,1,2\n,,\n0,,\n", 2, "lack the label"),
        ("click,a,b\n,1,2\n,,\n,3,4\n", 3, "are read as examples"),
        ("a,b,unused\n1,2,x\n,,x\n", 2, ""),
    ],
)
def test_what_is_done_with_an_empty_row_is_said(tmp_path, caplog, text, examples, said):
    assert len(ids_of(write(tmp_path / "log", text), table_layout("a", "b"))) == examples
    assert said in caplog.text and len(caplog.records) == bool(said)


@pytest.mark.parametrize("header", [True, False])
def test_a_lone_column_may_hold_its_own_name(tmp_path, header):
    path = write(tmp_path / "log", "word\n" * header + "x\nword\ny\n")
    expected = [[key("word", value)] for value in ("x", "word", "y")]
    assert ids_of(path, table_layout("word", header=header)) == expected


def test_a_skipped_bad_line_does_not_become_an_empty_example(tmp_path):
    path, progress = write(tmp_path / "log", "a\nx\n\0\n\n"), data.Progress()
    found = ids_of(path, table_layout("a"), skip_bad_lines=True, progress=progress)
    assert (found, progress.skipped_lines) == ([[key("a", "x")], [0]], 1)


def test_criteo_and_parquet_keep_their_empty_examples(tmp_path):
    row, empty = "\t".join(["5"] * 13 + ["a1b2c3d4"] * 26) + "\n", "\t" * 38 + "\n"
    layout = data.detect(write(tmp_path / "train", f"0\t{row}1\t{row}"))
    found = parse(write(tmp_path / "new", empty + row + empty), layout, labels=False)
    assert found["dense"] == [[None] * 13, [5] * 13, [None] * 13]
    assert ids_of(write(tmp_path / "new", empty), layout) == [[0] * 26]
    pq.write_table(pa.table({"a": [None, "x", None]}), tmp_path / "new")
    assert ids_of(tmp_path / "new", table_layout("a")) == [[0], [key("a", "x")], [0]]


@pytest.mark.parametrize(
    ("format", "label", "ids", "no_ids"),
    [
        ("slot:value", "click:{} ", "item:7", ""),
        ("value:slot", "{}:1 ", "7:2", ""),
        ("libsvm", "{} ", "7:1", ""),
        ("multislot", "1 {} ", "1 7", "0"),
    ],
)
def test_slot_files_keep_their_empty_examples(tmp_path, small_blocks, format, label, ids, no_ids):
    lines = [no_ids, ids, no_ids, ids] * 100
    labelled = "".join(f"{label.format(i % 2)}{line}\n\n" for i, line in enumerate(lines))
    slots = {"slots": ["click", "item"]} if format == "multislot" else {}
    layout = data.detect(write(tmp_path / "train", labelled), format=format, **slots)
    expected = [[[]], [[7]]] * 200
    assert ids_of(tmp_path / "train", layout) == expected
    assert ids_of(write(tmp_path / "new", "\n".join(lines) + "\n"), layout) == expected
    assert ids_of(write(tmp_path / "new", no_ids + "\n"), layout) == [[[]]]


@pytest.mark.slow
def test_predict_prints_a_line_for_each_example(tmp_path):
    train = write(tmp_path / "train", "click,user,item\n" + "1,u1,i1\n0,u2,i2\n" * 100)
    run_cli("train", train, "--out", tmp_path / "model", "--tower=8")
    labelled = write(tmp_path / "a", "click,user,item\n0,u1,i1\n0,,\n0,u2,i2\n")
    new = write(tmp_path / "b", "user,item\nu1,i1\n,\nu2,i2\n")
    found = list(map(float, run_cli("predict", tmp_path / "model", labelled, new).stdout.split()))
    assert len(set(found[:3])) == 3 and found[3:] == pytest.approx(found[:3])
