"""MultiSlot, slot:value, value:slot and libsvm."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.logs import collect, parse, refusal, signed, write
from tf_ps import data
from tf_ps.data import Column, Layout

FEED = """name: "MultiSlotDataFeed" batch_size: 2 pipe_command: "cat"
multi_slot_desc {
  slots { name: "click" type: "uint64" is_dense: true is_used: true shape: -1 shape: 1 }
  slots { name: "items" type: "uint64" is_used: true }
  slots { name: "old" type: "uint64" is_used: false }
  slots { name: "vector" type: "float" is_dense: true is_used: true shape: [-1, 3] }
  slots { name: "prices" type: "float" is_used: true }
}"""
COUNTED = ["1 0 2 901 77 1 5 3 0.5 0 1.25 2 0 -3", "1 1 1 0 0 1 0 0"]
FEATURES = {
    "ids": [[[901, 77]], [[]]],
    "dense": [[0.5, 0, 1.25], [None] * 3],
    "floats": [[[0, -3]], [[]]],
}
PAIRS = "click:1 user:5 item:7 item:8 price:0.5\nitem:9 click:0 user:6\n"


@pytest.fixture
def log(tmp_path):
    return lambda *lines: write(tmp_path / "part-0", "\n".join(lines))


@pytest.fixture
def feed(tmp_path):
    return write(tmp_path / "config" / "feed.pbtxt", FEED)


def test_multislot_slots_may_be_empty_dense_float_valued_or_unused(log, feed):
    layout = data.detect(log(*COUNTED), data_feed=feed)
    assert collect(data.read(log(*COUNTED), layout, batch_size=1)) == FEATURES | {
        "label": [[0], [1]]
    }
    assert parse(log(*COUNTED), layout, labels=False) == FEATURES
    assert parse(log(*(line[4:] for line in COUNTED)), layout, labels=False) == FEATURES


def test_data_feed_beside_the_file_is_used(log, feed, tmp_path):
    path = log(*COUNTED)
    assert data.detect(path).label is None
    expected = data.detect(path, data_feed=feed)
    write(tmp_path / "feed.pbtxt", FEED)
    assert data.detect(path) == expected


def test_instance_id_and_content(log, feed):
    path = log(*(f"1 ex{i} 1 über {line}" for i, line in enumerate(COUNTED)))
    result = parse(
        path, data.detect(path, data_feed=feed), labels=False, text=["ins_id", "content"]
    )
    assert result == FEATURES | {"text": [[b"ex0", "über".encode()], [b"ex1", "über".encode()]]}


def test_numeric_instance_id_is_not_guessed(log, feed):
    path = log(*(f"1 {i} {line}" for i, line in enumerate(COUNTED)))
    with pytest.raises(ValueError, match=r"6 slots in a line, but 5 are declared.*--prefixes"):
        data.detect(path, data_feed=feed)
    assert (
        parse(path, data.detect(path, data_feed=feed, prefixes="ins_id"), labels=False) == FEATURES
    )


@pytest.mark.parametrize("text", ["slots {", "name: 'x'", FEED.replace('"float"', '"string"')])
def test_bad_data_feed_is_named(log, feed, text):
    with pytest.raises(ValueError, match=r"feed\.pbtxt"):
        data.detect(log(*COUNTED), data_feed=write(feed, text))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("1 0 2 901", "slot 'items' announces 2 values, but the line ends after 1"),
        ("1 0 99999999999999999 1", "slot 'items' announces"),
        ("1 0 1 5", "the line ends before slot 'old'"),
        ("1 0 x 5", "slot 'items' must start with the count"),
        (f"1 0 1 {2**64} 0 0 0", f"slot 'items' has '{2**64}'"),
        ("1 0 1 7.5 0 0 0", "--numeric"),
        ("1 0 0 0 2 1 2 0", "slot 'vector' has 2 values, but must have 3"),
        ("1 0 0 0 0 1 inf", "slot 'prices' has 'inf'"),
        ("1 0 0 0 0 0 1 4", "goes on with '1'"),
        ("1 3 0 0 0 0", "'click' has '3'"),
        ("2 0 1 0 0 0 0", "'click' has several values"),
    ],
)
def test_bad_line_is_named_or_skipped(log, feed, small_blocks, line, problem):
    layout, progress = data.detect(log(*COUNTED), data_feed=feed), data.Progress()
    expected = parse(log(*COUNTED * 100), layout)
    path = log(*COUNTED * 50, "", line, *COUNTED * 50)
    message = refusal(path, layout)
    assert message.startswith(f"{path}, line 102: ") and problem in message
    assert parse(path, layout, skip_bad_lines=True, progress=progress) == expected
    assert progress.skipped_lines == 1


def test_thousands_of_bad_lines_are_all_counted(log):
    path, progress = log(*[PAIRS + "oops"] * 3000), data.Progress()
    assert len(parse(path, skip_bad_lines=True, progress=progress)["ids"]) == 6000
    assert progress.skipped_lines == 3000


def test_slot_beyond_the_limit_is_refused(log):
    layout = Layout("slot:value", [Column("a")], ragged=True)
    assert "limit of 1000000" in refusal(log("a:1 " * 1_000_001), layout, labels=False)
    dense = Layout("slot:value", [Column("a")])
    assert "line 2: slot 'a' has more" in refusal(log("a:1", "a:1 a:2"), dense, labels=False)


@pytest.mark.parametrize(
    "text",
    [
        PAIRS,
        PAIRS.encode("utf-8-sig"),
        PAIRS.encode("utf-16"),
        PAIRS.replace("\n", " \r\n\r\n "),
        PAIRS.replace(" ", "\t"),
        PAIRS.replace(" ", "   "),
        "1:click 5:user 7:item 8:item 0.5:price\n9:item 0:click 6:user",
        "1 user:5 item:7 item:8 price:0.5\n0 item:9 user:6",
        "a\tclick:1 user:5 item:7 item:8 price:0.5\nb\titem:9 click:0 user:6 user:",
    ],
)
def test_pairs_in_any_order_and_spelling(tmp_path, text):
    assert parse(write(tmp_path / "log", text)) == {
        "ids": [[[7, 8], [5]], [[9], [6]]],
        "dense": [[0.5], [None]],
        "label": [[1], [0]],
    }


def test_numbered_slots_are_told_from_their_values(log):
    forward = [f"click:{i % 2} 2:{100 + i} 10:{200 + i}" for i in range(9)]
    backward = [f"{i % 2}:1 {100 + i}:2 {200 + i}:10" for i in range(9)]
    assert data.detect(log(*backward)).slots == ("2", "10")
    assert parse(log(*backward)) == parse(log(*forward))
    assert "cannot tell which side" in refusal(log("1:2 3:4"))


def test_unknown_slot_is_reported_unless_slots_were_listed(log, caplog):
    detected, listed = data.detect(log(PAIRS)), data.detect(log(PAIRS), slots=["user"])
    path = log("click:1 user:5 late:3")
    assert parse(path, listed)["ids"] == [[[5]]] and not caplog.text
    assert parse(path, detected)["ids"] == [[[], [5]]] and "'late'" in caplog.text
    assert "none of the line's slots" in refusal(log("5:user 7:item"), detected, labels=False)


def test_libsvm_keeps_index_zero_and_the_values(log):
    path = log("# made by hand", "+1 qid:4 0:2 7:0.5 # first", "-1", "-1 3:1")
    assert collect(data.read(path, batch_size=2)) == {
        "ids": [[[signed(2**63), 7]], [[]], [[3]]],
        "id_weights": [[[2, 0.5]], [[]], [[1]]],
        "label": [[1], [0], [0]],
    }


IDS = st.one_of(st.integers(0, 2**64 - 1), st.sampled_from([2**31, 2**53 + 1, 2**63, 2**64 - 1]))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.lists(IDS, min_size=1), st.lists(IDS)), min_size=1, max_size=5))
def test_ids_survive_bit_for_bit(tmp_path_factory, rows):
    writers = {
        "multislot": lambda _, ids: [len(ids), *ids],
        "slot:value": lambda name, ids: [f"{name}:{i}" for i in ids],
        "value:slot": lambda name, ids: [f"{signed(i)}:{name}" for i in ids],
    }
    path, names = tmp_path_factory.mktemp("ids") / "log", ("a", "a_long_slot_name")
    for form, tokens in writers.items():
        lines = (" ".join(map(str, tokens(names[0], a) + tokens(names[1], b))) for a, b in rows)
        layout = Layout(form, [Column(name) for name in names], ragged=True)
        result = parse(write(path, "\n".join(lines)), layout, labels=False)
        assert result["ids"] == [[[signed(i) for i in ids if i] for ids in row] for row in rows]
