"""JSON Lines, TFRecord, Vowpal Wabbit, libffm and tables in memory, as people write them."""

import gzip
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.logs import (
    as_lists,
    collect,
    example,
    key,
    parse,
    refusal,
    write,
    write_json,
    write_records,
)
from tf_ps import data
from tf_ps.data import Column, Layout
from tf_ps.data.formats.structured import json_lines, tfrecord
from tf_ps.data.io import text_blocks
from tf_ps.data.layout import MAX_COLUMNS

STORED = Path(__file__).parents[1] / "formats" / "layout_v2"
CLICKS = Layout("jsonl", (Column("click", "label"), Column("a")))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log"


def ids_of(column, values):
    return [[0 if value is None else key(column, str(value))] for value in values]


@pytest.mark.parametrize(
    "values",
    [
        [7, None, 2**64 - 1],
        [-1, 2**64 - 1, 2**70],
        [7, "007", "x", 7.5],
        [0.5, 2**53 + 1],
        [None, "late"],
    ],
)
def test_json_ids_keep_every_digit_as_their_type_changes(path, small_blocks, monkeypatch, values):
    monkeypatch.setattr(json_lines, "FIRST_ROWS", 5)
    values = [value for value in values for _ in range(70)]
    write_json(path, [{"click": 1, "a": value} for value in values])
    assert parse(path, CLICKS)["ids"] == ids_of("a", values)
    assert parse(path, data.detect(path, categorical="a"))["ids"] == ids_of("a", values)


def test_json_with_missing_keys_objects_and_lists(path):
    rows = [
        {"click": True, "user": {"id": 7, "geo": {"lat": 0.5}}, "tags": ["a|b", "c"], "ads": [{}]},
        {"user": None, "click": False, "tags": "c"},
        {"click": False, "user": {"id": "x"}, "tags": None, "ads": []},
    ]
    layout = data.detect(write_json(path, rows))
    assert (layout.slots, layout.dense) == (("user.id", "tags"), ("user.geo.lat",))
    both, c = key("tags", "a|b"), key("tags", "c")
    expected = [[[key("user.id", 7)], [both, c]], [[], [c]], [[key("user.id", "x")], []]]
    assert parse(path, layout) == {
        "ids": expected,
        "dense": [[0.5], [None], [None]],
        "label": [[1], [0], [0]],
    }
    raw = {"user.id": ["7"], "tags": ["a|b^c"], "user.geo.lat": [0.5]}
    features = layout.features({name: tf.constant(values) for name, values in raw.items()})
    assert as_lists(features["ids"]) == expected[:1]


def test_json_that_spells_dates_or_lists_otherwise_gets_a_warning(path, caplog):
    layout = data.detect(write_json(path, [{"click": 1, "day": "2024-03-01", "seen": [1, 2]}]))
    parse(write_json(path, [{"click": 1, "day": "01/03/2024", "seen": "1^2"}]), layout)
    assert "'day' has '01/03/2024'" in caplog.text and "'seen' has '1^2'" in caplog.text


def test_columns_that_come_or_go_get_a_warning(path, caplog):
    layout = data.detect(write_json(path, [{"click": 1, "a": 1, "b": 2}]))
    parse(write_json(path, [{"Click": 1, "A": 1, "c": 2}]), layout)
    assert "such as 'c'" in caplog.text and "has a value for b," in caplog.text
    assert "no column 'a'" in refusal(write_json(path, [{"click": 1, "c": 2}]), layout)
    assert "no column 'click'" in refusal(write_json(path, [{"a": 1}]), layout)
    assert data.detect(path, columns=["click", "a", "rare"]).slots == ("a", "rare")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"click": 1, "a": ', "not one JSON object"),
        ('{"click": 1} {"click": 0}', "not one JSON object"),
        ("null", "not an object"),
        ('{"a": 1}', "'click' is empty"),
        ('{"click": 1, "a": {"b": 1}}', "holds an object"),
        ('{"click": 1, "a": [1, 2]}', "--multi-value"),
        ('{"click": 1, "a": 1.2345e17}', "rounded"),
        ('{"click": 1, "a": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_json_line_is_named_or_skipped(path, small_blocks, line, problem):
    good = '{"click": 0, "a": 7}\n' * 120
    message = refusal(write(path, f"{good}\n{line}\n{good}"), CLICKS)
    assert message.startswith(f"{path}, line 122: ") and problem in message
    assert "--skip-bad-lines" in message
    assert parse(path, CLICKS, skip_bad_lines=True)["ids"] == ids_of("a", [7]) * 240


VALUES = st.sampled_from([None, 7, -1, 2**63, 2**64, 7.0, 1e-7, 1e17, "7", "a|é", True, "", {}])
CELLS = VALUES | st.lists(VALUES, max_size=2)
COLUMNS = Column("a"), Column("b.c", multi_value=True), Column("n", "dense")


def outcome(path, layout):
    progress = data.Progress()
    options = {"labels": False, "skip_bad_lines": True, "may_be_empty": True}
    return parse(path, layout, progress=progress, **options), progress.skipped_lines


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from("acn"), st.lists(CELLS, min_size=1, max_size=4))
def test_json_row_is_read_alike_by_both_parsers_and_beside_any_others(tmp_path_factory, at, cells):
    path, layout = tmp_path_factory.mktemp("json") / "log", Layout("jsonl", COLUMNS, ragged=True)
    rows = [{"b": {at: cell}} if at == "c" else {at: cell} for cell in cells]
    rows = [{"a": 1} | row for row in rows]
    alone = [outcome(write_json(path, [row]), layout)[0] for row in rows]
    together = outcome(write_json(path, rows), layout)
    assert together[0] == {n: [r for x in alone if x for r in x[n]] for n in max(alone, key=len)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_lines._Reader, "_read_quickly", lambda *_: None)
        assert outcome(path, layout) == together


def test_tfrecord_features_may_change_type_come_late_or_hold_joined_lists(
    path, small_blocks, monkeypatch
):
    monkeypatch.setattr(tfrecord, "FIRST_ROWS", 2)
    cells = {None: [], 7: [7], "7|x": [7, "x"], 7.5: ["7.5"], b"\xff": [b"\xff"]}
    rows = [{"click": 1, "a": value} for value in cells for _ in range(40)]
    layout = Layout("csv", (Column("click", "label"), Column("a", multi_value=True)), ragged=True)
    expected = [[[key("a", v) for v in values]] for values in cells.values()]
    assert parse(write_records(path, rows), layout)["ids"] == [
        x for x in expected for _ in range(40)
    ]


def test_tfrecord_features_may_be_empty_lists_or_too_long(path):
    empty = tf.train.Example.FromString(example({"click": 0}))
    empty.features.feature["a"].int64_list.SetInParent()
    rows = [{"click": 1, "a": -(2**63)}, empty.SerializeToString(), {"click": 0}]
    assert parse(write_records(path, rows[::2]))["ids"] == ids_of("a", [-(2**63), None])
    assert parse(write_records(path, rows))["ids"] == ids_of("a", [-(2**63), None, None])
    write_records(path, [*rows, {"click": 0, "a": [1, 2]}])
    assert "record 4: column 'a' has 2 values" in refusal(path, CLICKS)


def test_damaged_or_cut_record_is_named(path, small_blocks):
    rows = [{"click": 1, "a": 100}] * 60
    whole = write_records(path, rows).read_bytes()
    size, layout = len(whole) // 60, data.detect(path)

    def flipped(at):
        return write(path, whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])

    assert refusal(flipped(40 * size + 20)).startswith(f"{path}, record 41: it is damaged")
    assert len(parse(path, skip_bad_lines=True)["ids"]) == 59
    for at, number in ((40 * size + 1, 41), (9, 1)):
        message = refusal(flipped(at), layout, skip_bad_lines=True)
        assert f"record {number}: its length" in message and "--skip" not in message
    assert "record 60: the file is cut short" in refusal(write(path, whole[:-5]))
    assert len(parse(path, skip_bad_lines=True)["ids"]) == 59
    for compression in ("GZIP", "ZLIB"):
        packed = write_records(path, rows, compression).read_bytes()
        assert "cut or damaged at record" in refusal(write(path, packed[:-9]), layout)
    assert "record 61: it is not a tf.train.Example" in refusal(write_records(path, [*rows, b"x"]))


def test_records_of_other_messages_are_refused(path):
    message = tf.train.SequenceExample.FromString(example({"click": 1, "a": 1}))
    message.feature_lists.feature_list["seen"].feature.add().int64_list.value.append(1)
    write_records(path, [message.SerializeToString()])
    assert "SequenceExample" in refusal(path) and "SequenceExample" in refusal(path, CLICKS)


@pytest.mark.parametrize("length", [0x8B1F, 0x0178, 0x9C78])
def test_first_records_length_may_look_like_compression(path, length):
    rows = ({"click": 1, "a": "x" * size} for size in range(length - 45, length))
    row = next(row for row in rows if len(example(row)) == length)
    assert parse(write_records(path, [row]))["ids"] == ids_of("a", [row["a"]])


VOWPAL_WABBIT = """\
1 2.5 'first |user u1 |words:2 the:0.5 cat |n price:3.5
-1 second|words dog 9:3 | alone

-1 |user u2 |n price:1e1 |user u3
"""


def test_vowpal_wabbit(path):
    layout = data.detect(write(path, VOWPAL_WABBIT))
    assert (layout.slots, layout.dense) == (("user", "words", "features"), ("price",))
    result = parse(path, layout, text=["tag"])
    assert result == {
        "ids": [
            [[key("user", "u1")], [key("words", "the"), key("words", "cat")], []],
            [[], [key("words", "dog"), key("words", 9)], [key("features", "alone")]],
            [[key("user", "u2"), key("user", "u3")], [], []],
        ],
        "id_weights": [[[1], [1, 2], []], [[], [1, 3], [1]], [[1, 1], [], []]],
        "dense": [[3.5], [None], [10]],
        "label": [[1], [0], [0]],
        "weight": [2.5, 1, 1],
        "text": [[b"first"], [b"second"], [b""]],
    }
    raw = {"user": ["u1"], "words": ["the|cat:2"], "features": [""], "price": [3.5]}
    features = layout.features({name: tf.constant(values) for name, values in raw.items()})
    assert {n: as_lists(x) for n, x in features.items()} == {n: result[n][:1] for n in features}
    assert features.keys() == layout.feature_spec().keys()
    unlabelled = write(path, "'first |user u1 |words the cat:2 |n price:3.5\n")
    assert parse(unlabelled, layout, labels=False) == {n: result[n][:1] for n in features}


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("1 u1", "no |"),
        ("1 |user u1:x", "'u1:x'"),
        ("1 |user u1:1e99", "too large"),
        ("1 2 3 4 5 |user u1", "not a label, importance and tag"),
        ("1:0.5:0.2 |user u1", "column 'label' has '1:0.5:0.2'"),
        ("1 -2 |user u1", "negative"),
        ("1 |n price:1 price:2", "2 values"),
    ],
)
def test_bad_vowpal_wabbit_line_is_named(path, line, problem):
    layout = data.detect(write(path, VOWPAL_WABBIT))
    message = refusal(write(path, VOWPAL_WABBIT + line), layout)
    assert message.startswith(f"{path}, line 5: ") and problem in message


def test_weights_that_a_layout_cannot_take_are_not_lost_silently(path, caplog):
    assert "no weights for 'a'" in refusal(write(path, "1 |a x\n1 3 |a y:2\n"), CLICKS)
    assert "importances that are left out" in caplog.text


def test_damaged_vowpal_wabbit_lines_leave_the_others_alone(path):
    layout, draw = data.detect(write(path, VOWPAL_WABBIT)), random.Random(0)
    good = VOWPAL_WABBIT.splitlines()[0]
    expected = parse(write(path, good), layout)
    for _ in range(40):
        lines = [good]
        for _ in range(20):
            line = list(good.replace("first", "other"))
            for _ in range(draw.randint(1, 4)):
                at = draw.randrange(len(line) + 1)
                line[at : at + draw.randrange(4)] = draw.choice([*"|:' \t-.é1", "", "e99", "nan"])
            lines += ["".join(line), good]
        progress = data.Progress()
        options = {"text": ["tag"], "skip_bad_lines": True, "progress": progress}
        result = parse(write(path, "\n".join(lines)), layout, **options)
        kept = [i for i, tag in enumerate(result["text"]) if tag == [b"first"]]
        assert all([result[name][i] for i in kept] == expected[name] * 21 for name in expected)
        assert progress.examples + progress.skipped_lines == len(lines)


@pytest.mark.parametrize("text", ["click|a\n1|x y\n", "click | a\n1 | x\n", "|click|a\n0|1|x y\n"])
def test_table_with_bars_is_not_vowpal_wabbit(path, text):
    assert data.detect(write(path, text)).format == "csv"


def test_libffm(path):
    write(path, "4.5 1:9:0.5 0:0:1 1:8:2 2:7:3.5\n1 0:5:1\n")
    layout = data.detect(path, task="regression", numeric="2")
    assert parse(path, layout) == {
        "ids": [[[-(2**63)], [9, 8]], [[5], []]],
        "id_weights": [[[1], [0.5, 2]], [[1], []]],
        "dense": [[3.5], [None]],
        "label": [[4.5], [1]],
    }
    assert parse(write(path, "0:5:1\n\n"), layout, labels=False)["ids"] == [[[5], []], [[], []]]
    assert "line 1: expected field:index:value" in refusal(write(path, "1 0:5\n"), layout)


def test_data_frame_with_mixed_objects_and_a_named_index():
    frame = pd.DataFrame(
        {
            "click": [True, False, False],
            "item": [2**64 - 1, "x", pd.NA],
            "seen": [np.array([1, 2]), ["y"], None],
            "site": pd.Categorical(["a", None, "a"]),
            "other": [object(), 1, 2],
        },
        pd.Index([5, 6, 7], name="user"),
    )
    assert data.detect(frame).names("ignored") == ("other",)
    site = [key("site", "a")]
    assert collect(data.read(frame, batch_size=2))["ids"] == [
        [[key("user", 5)], [key("item", str(2**64 - 1))], [key("seen", 1), key("seen", 2)], site],
        [[key("user", 6)], [key("item", "x")], [key("seen", "y")], []],
        [[key("user", 7)], [], [], site],
    ]


def test_tables_in_memory_are_shared_among_workers_and_name_their_bad_rows(small_blocks):
    table = pa.table({"click": [1] * 100, "a": range(100)})
    shares = [parse(table.to_batches(30), worker=i, workers=3)["ids"] for i in range(3)]
    assert sorted(row for share in shares for row in share) == sorted(ids_of("a", range(100)))
    held = data.InMemoryDataset(table)
    held.load()
    assert len(held) == 100
    assert "The table, row 2: " in refusal(pa.table({"click": [1, 2], "a": [1, 2]}))
    assert "is empty" in refusal(table.slice(0, 0))


@pytest.mark.parametrize(
    ("write_rows", "unit"),
    [
        (write_json, "line"),
        (write_records, "record"),
        (lambda path, rows: pa.Table.from_pylist(rows), "row"),
        *(
            (lambda path, rows, f=form: write(path, "".join(f.format(**r) for r in rows)), "line")
            for form in ("{click} |a {a}\n", "{click} 0:{a}:1\n", "click:{click} a:{a}\n")
        ),
    ],
)
def test_skipping_is_advised_only_when_few_would_go(path, write_rows, unit):
    few = [{"click": 3 if i == 50 else i % 2, "a": i + 1} for i in range(100)]
    message = refusal(write_rows(path, few))
    assert f"{unit} 51: " in message and "--skip-bad-lines" in message
    ratings = [{"click": 1 + i % 5, "a": i + 1} for i in range(100)]
    for rows in (ratings, ratings[1:2]):
        message = refusal(write_rows(path, rows))
        assert "--label-threshold" in message and "--skip-bad-lines" not in message


@pytest.mark.parametrize(
    "content",
    [
        b"ORC\x11\0\0\n\x06" + random.Random(0).randbytes(5000),
        b"\0\0\0\x18ftypmp42" + bytes(100),
        b"ARROW1\0\0",
        '[{"click": 1, "a": 2},\n{"click": 0, "a": 3}]',
        json.dumps([{"click": 1, "a": 2}] * 3, indent=1),
        '<?xml version="1.0"?>\n<rows>a,b</rows>',
        "% by Weka\n@RELATION clicks\n@data\n1,2\n3,4\n",
    ],
    ids=range(7),
)
def test_unknown_format_points_to_a_converter(path, content):
    assert "--pipe-command" in refusal(write(path, content))


@pytest.mark.parametrize("start", [b"", b"click,a\n"])
@pytest.mark.parametrize("byte", [b"x", b"\0"])
def test_endless_line_in_a_gzip_is_refused_as_too_long(path, start, byte):
    write(path, gzip.compress(start) + gzip.compress(byte * (1 << 20), 1) * 2048)
    assert text_blocks.TOO_LONG in refusal(path)
    assert text_blocks.TOO_LONG in refusal(path, CLICKS)


def test_too_many_columns_are_refused(path):
    names = [f"c{i}" for i in range(MAX_COLUMNS + 1)]
    for line in (",".join(names), json.dumps(dict.fromkeys(names, 1)), ":1 ".join([*names, ""])):
        assert "50,001 columns, but the limit is 50,000" in refusal(write(path, line))


def test_stored_layout_of_version_2_keeps_its_meaning():
    for name, expected in json.loads((STORED / "expected.json").read_text()).items():
        layout = Layout.from_json((STORED / f"{name}.json").read_text())
        assert parse(STORED / name, layout) == expected
