"""Lists within cells, RecBole's and MovieLens' tables, and tables without a header."""

import dataclasses

import click
import pytest
import tensorflow as tf
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.logs import as_lists, key, parse, refusal, write
from tf_ps import data
from tf_ps.cli.options.data_options import data_options
from tf_ps.data import Column, Layout

RATINGS = ["user", "item", "rating", "time"]


def table(folder, cells, delimiter=","):
    quoted = ['"' + cell.replace('"', '""') + '"' for cell in cells]
    rows = [f"{i % 2}{delimiter}u{delimiter}{cell}\n" for i, cell in enumerate(quoted)]
    return write(folder / "log.csv", delimiter.join(["click", "user", "tag\n"]) + "".join(rows))


def tags(path, layout):
    """From the reader, which the export's ops must match."""
    return [row[1] for row in parse(path, layout)["ids"]]


def exported(layout, cells):
    raw = {"user": tf.constant(["u"] * len(cells)), "tag": tf.constant(cells)}
    return [row[1] for row in as_lists(layout.features(raw)["ids"])]


def keys(lists):
    return [[key("tag", value) for value in values] for values in lists]


NUMBERS = [[12, 65, 7], [12], [], [65, 7]]
WORDS = [["New York", 'it\'s, "so"'], [], ["a\\b"]]


@pytest.mark.parametrize(
    ("cells", "lists"),
    [
        *(([mark.join(map(str, x)) for x in NUMBERS], NUMBERS) for mark in [*"|^;, ", ", "]),
        ([str(x) for x in NUMBERS], NUMBERS),
        (["[12,65,7]", "[12]", "", "[65,null,7]"], NUMBERS),
        (["[12 65\n  7]", "[12]", "[]", "[65  7]"], NUMBERS),
        (["[np.int64(12), np.int64(65)]", "[np.int64(7)]"], [[12, 65], [7]]),
        ([str(x) for x in WORDS], WORDS),
        (["['New York' 'b']", "['b']"], [["New York", "b"], ["b"]]),
        (["[New York, nanny]", "[b]"], [["New York", "nanny"], ["b"]]),
        (["['a', 'b']", "[]", "b"], [["a", "b"], [], ["b"]]),
        (["a^b", "b"], [["a", "b"], ["b"]]),
    ],
)
def test_lists_are_split_by_the_reader_and_by_an_export(tmp_path, caplog, cells, lists):
    path = table(tmp_path, cells)
    layout = Layout.from_json(data.detect(path).to_json())
    assert tags(path, layout) == exported(layout, cells) == keys(lists)
    assert not caplog.text


@pytest.mark.parametrize(
    ("cells", "mark"),
    [
        (["12", "65", "12,65"], ","),
        (["12 65", "7 12"], " "),
        (["i12 i65", "i7"], " "),
        (["red", "red blue", "blue", "blue red"], " "),
    ],
)
def test_ambiguous_list_gets_advice_that_works(tmp_path, caplog, cells, mark):
    path = table(tmp_path, cells)
    assert not data.detect(path).ragged
    assert "--separator" in caplog.text and f"tag={mark}" in caplog.text
    layout = data.detect(path, separator={"tag": mark})
    assert tags(path, layout) == exported(layout, cells) == keys(c.split(mark) for c in cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["New York", "Los Angeles", "Paris", "York"],
        ["Smith, John", "Doe, Jane"],
        ["[deleted]", "[18-25]"],
        ["2024-05-01 09:00:00", "2024-05-01 10:00:00"],
        ["Mozilla/5.0 (X11; Linux)", "curl/8"],
    ],
)
def test_free_text_stays_one_category(tmp_path, caplog, cells):
    path = table(tmp_path, cells)
    assert tags(path, data.detect(path)) == [key("tag", cell) for cell in cells]
    assert not caplog.text


def test_decimal_commas_stay_numbers_and_bracketed_numbers_are_a_vector(tmp_path, caplog):
    assert parse(table(tmp_path, ["12,5", "7"], ";"))["dense"] == [[12.5], [7]]
    assert parse(table(tmp_path, ["1,200.25", "7.5"]))["dense"] == [[1200.25], [7.5]]
    assert parse(table(tmp_path, ["[0.5, 1.0]", "[]"]))["dense"] == [[0.5, 1], [None, None]]
    assert not caplog.text


def test_named_list_columns_find_their_separator(tmp_path):
    path = table(tmp_path, ["12,65", "7"])
    assert tags(path, data.detect(path, multi_value="tag")) == keys([[12, 65], [7]])
    assert tags(path, data.detect(path, sequence={"tag": 1})) == keys([[65], [7]])


def test_saved_layout_keeps_its_meaning_and_warns(tmp_path, caplog):
    columns = Column("click", "label"), Column("user"), Column("tag", multi_value=True)
    path, layout = table(tmp_path, ["[12, 65]", "[7]"]), Layout("csv", columns, ragged=True)
    assert tags(path, layout) == keys([["[12, 65]"], ["[7]"]])
    assert "has '[12, 65]'" in caplog.text and "--separator" in caplog.text


PIECES = st.sampled_from([*"[]'\",\\ \n7aé", "None", "np.str_(", ")"])


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.lists(PIECES).map("".join), min_size=1, max_size=30), st.sampled_from(", "))
def test_export_splits_any_bracketed_text_as_the_reader_does(tmp_path_factory, cells, mark):
    tag = Column("tag", multi_value=True, separator=mark, brackets=True)
    layout = Layout("csv", (Column("click", "label"), Column("user"), tag), True, delimiter=",")
    cells = [f"[{cell}]" for cell in cells]
    assert tags(table(tmp_path_factory.mktemp("list"), cells), layout) == exported(layout, cells)


@pytest.mark.parametrize(
    ("given", "separator"),
    [(["="], "="), (["a=,", "b c= ", "d=="], {"a": ",", "b c": " ", "d": "="})],
)
def test_separator_flag(given, separator):
    seen = []
    command = click.command()(data_options()(lambda data: seen.append(data.layout)))
    CliRunner().invoke(command, [f"--separator={each}" for each in given])
    assert seen == [{"separator": separator}]


def test_recbole_header_gives_names_and_types(tmp_path):
    header = "id:token\tseen:token_seq\trating:float\tage:float\tv:float_seq\n"
    path = write(tmp_path / "log.inter", header + "1.5\ta b\t4\t30\t1 2\nx|y\t\t3\t41\t3 4\n")
    layout = data.detect(path, label="rating", label_threshold=4)
    assert layout == data.detect(path, label="rating:float", label_threshold=4)
    assert parse(path, layout) == {
        "ids": [
            [[key("id", "1.5")], [key("seen", "a"), key("seen", "b")]],
            [[key("id", "x|y")], []],
        ],
        "dense": [[30, 1, 2], [41, 3, 4]],
        "label": [[1], [0]],
    }
    released = Layout("tsv", (Column("id:token"),))
    assert parse(path, released, labels=False)["ids"][0] == [key("id:token", "1.5")]
    assert "has a header, but no examples" in refusal(write(path, header))


def test_movielens_colons(tmp_path):
    text = '1::"Up": a, b::5::978300760\n2::661::3::978302109\n'
    path = write(tmp_path / "ratings.dat", text)
    assert "--columns" in refusal(path)
    layout = data.detect(path, columns=RATINGS, label="rating", task="regression", ignore="time")
    assert parse(path, layout) == parse(path, dataclasses.replace(layout, delimiter="::"))
    assert parse(path, layout) == {
        "ids": [[key("user", 1), key("item", '"Up": a, b')], [key("user", 2), key("item", 661)]],
        "label": [[5], [3]],
    }
    assert "line 3: expected 4 fields, found 2" in refusal(write(path, text + "3::4\n"), layout)


@pytest.mark.parametrize(
    "row",
    [
        "U{i}X,B{i},{r}.0,13000{i}",
        "user{i},item{i}",
        "ann{r},2024-05-{i:02},x,{w}",
        "{w},shoes,red",
        "u{i},x{w},click",
        "a{i:07x},f{r:07x}",
    ],
)
def test_first_row_of_values_is_not_taken_for_a_header(tmp_path, row):
    rows = [
        row.format(i=i, r=i % 5, w="abcdefg"[i % 7]) for i in range(1, 7 if "{i" in row else 20)
    ]
    path = write(tmp_path / "log", "\n".join(rows))
    assert "seems to have no header" in refusal(path, labels=False)
    layout = data.detect(path, columns=list("abcd")[: row.count(",") + 1])
    assert len(parse(path, layout, labels=False)["ids"]) == len(rows)
