"""CSV, TSV and Parquet as people save them."""

import csv
import datetime
import decimal
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.logs import key, parse, refusal, write
from tf_ps import data
from tf_ps.data.formats.plain_rows import PlainRows
from tf_ps.data.io import text_blocks

CLEAN = "click,site,city,price\n1,7,Köln,1.5\n0,,Orléans,\n0,007,Köln,1200.25\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def rewritten(row=lambda cells: cells, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows(row(line.split(",")) for line in CLEAN.splitlines())
    return out.getvalue()


SAME_DATA = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "ctrl-z": CLEAN + "\x1a",
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS,
    "grouped digits": SEMICOLONS.replace("1200", "1.200"),
    "declared delimiter": "sep=;\n" + SEMICOLONS,
    "all quoted": rewritten(quoting=csv.QUOTE_ALL),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n , , , \n"),
    "title": "Clicks, March\n\n" + CLEAN,
    "padded title": "Clicks,,,\n,,,\n" + CLEAN,
    "spaces": rewritten(lambda cells: [f" {cell}\xa0" for cell in cells]),
    "space before quotes": CLEAN.replace("Köln", ' "Köln"'),
    "delimiter ends each row": rewritten(lambda cells: [*cells, ""]),
    "delimiter ends data rows": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    "index column": "".join(f"{i or ''},{x}\n" for i, x in enumerate(CLEAN.splitlines())),
    "repeated header": CLEAN.replace("\n0,007", "\n\ufeffclick,site,city,price\n0,007"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "integers as floats": CLEAN.replace("1,7,", "1.0,7.0,"),
    "true and false": CLEAN.replace("\n1,", "\nTRUE,").replace("\n0,", "\nfalse,"),
    "exponents": CLEAN.replace("\n1,", "\n1E+00,").replace("1.5", "15e-1"),
    "minus one": CLEAN.replace("\n0,", "\n-1,"),
    "word for missing": CLEAN.replace("Orléans,", "Orléans,N/A"),
}


@pytest.fixture
def clean(tmp_path):
    return write(tmp_path / "clean.csv", CLEAN)


@pytest.fixture
def log(tmp_path):
    return lambda text: write(tmp_path / "log.csv", text)


def test_clean_file(clean):
    cologne = key("city", "Köln")
    assert parse(clean) == {
        "ids": [
            [key("site", 7), cologne],
            [0, key("city", "Orléans")],
            [key("site", "007"), cologne],
        ],
        "dense": [[1.5], [None], [1200.25]],
        "label": [[1], [0], [0]],
    }


@pytest.mark.parametrize("name", SAME_DATA)
def test_other_ways_to_save_it_give_the_same_result(clean, log, name):
    path, layout = log(SAME_DATA[name]), data.detect(clean)
    assert parse(path) == parse(path, layout) == parse(clean)
    assert parse(path, layout, labels=False) == parse(clean, labels=False)


def test_layout_finds_its_columns_in_any_order_and_case(clean, log):
    path = log("PRICE,extra,City ,SITE\n1.5,x,Köln,7\n,y,Orléans,\n1200.25,z,Köln,007\n")
    assert parse(path, data.detect(clean), labels=False) == parse(clean, labels=False)
    assert "has no column 'click'" in refusal(path, data.detect(clean))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("1,7,x", "expected 4 fields, found 3"),
        ("1,7,a,b,2", "expected 4 fields, found 5"),
        ("2,7,x,1", "column 'click' has '2'"),
        (",7,x,1", "column 'click' is empty"),
        ("-1,7,x,1", "a third label"),
        ("1,7,x,cheap", "column 'price' has 'cheap'"),
        ("1,7,x,inf", "column 'price'"),
        ("1,7,x,1e39", "too large"),
        ('1,7,x,"1,5"', "decimal mark"),
        ("1,1.23457E+17,x,1", "column 'site' has '1.23457E+17', a long id that was rounded"),
        ('1,7,"x,1', "never closed"),
        ('1,7,"x"y,1', "--no-quotes"),
        ("1,7,\0,1", "NUL"),
    ],
)
def test_bad_line_is_named_or_skipped(clean, log, small_blocks, line, problem):
    good, layout = "0,7,Köln,1.5\n" * 100, data.detect(clean)
    path = log(f"{CLEAN}\n{good}{line}\n{good}")
    message = refusal(path, layout)
    assert message.startswith(f"{path}, line 106: ") and problem in message
    progress = data.Progress()
    assert len(parse(path, layout, skip_bad_lines=True, progress=progress)["ids"]) == 203
    assert progress.skipped_lines == 1 and progress.problems[0] in message


def test_stray_quotes_do_not_swallow_the_rows_between_them(log):
    path = log('click\ttitle\tn\n1\t"Heroes\t1\n0\tb\t2\n1\t"Low\t3\n0\t5" disk\t4\n')
    assert "line 2" in refusal(path)
    ids = parse(path, data.detect(path, quotes=False))["ids"]
    assert [row[0] for row in ids] == [key("title", x) for x in ('"Heroes', "b", '"Low', '5" disk')]


def test_quoted_cells_may_hold_line_breaks_across_blocks(log, small_blocks):
    rows = '0,"a\n""b"",\n\nc"\n' * 200
    assert parse(log("click,text\n" + rows))["ids"] == [[key("text", 'a\n"b",\n\nc')]] * 200
    assert "line 802" in refusal(log("click,text\n" + rows + "7,x\n"))


@pytest.mark.parametrize("text", ["click;a;n\n1;x;1.234\n", 'click,a,n\n1,x,"1,234"\n'])
def test_ambiguous_number_needs_the_decimal_mark(log, text):
    path = log(text)
    assert "line 2" in refusal(path) and "--decimal" in refusal(path)
    values = {parse(path, data.detect(path, decimal=mark))["dense"][0][0] for mark in ".,"}
    assert sorted(values) == pytest.approx([1.234, 1234])


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ("1,1500,2024-03-01,é", None),
        ('1,"1,500",2024-03-01,é', "column 'item' has '1,500'"),
        ("1,(7),2024-03-01,é", "column 'item' has '(7)'"),
        ("1,7,01/03/2024,é", "column 'day' has '01/03/2024'"),
        ("1,7,2024-03-01,e\u0301", "not NFC"),
        ("1,7,2024-03-01,é\nTotal,7,,", "looks like a total"),
    ],
)
def test_respelled_categories_get_a_warning(log, caplog, row, warning):
    header = "click,item,day,name\n"
    layout = data.detect(log(header + "1,7,2024-03-01,é"))
    parse(log(header + row), layout, labels=False)
    assert warning in caplog.text if warning else not caplog.text


def test_numbers_in_disguise_do_not_silently_change_role(log, caplog):
    assert "'price' has '$1.50'" in refusal(log("click,a,price\n1,x,$1.50\n0,y,$2.25\n"))
    data.detect(log('click,a,item\n1,x,"1,500"\n0,y,7\n'))
    assert "thousands separators" in caplog.text


def test_mixed_encodings_are_refused_and_others_can_be_named(log):
    path = log("click,a\n1,é\n".encode() + "0,é\n".encode("cp1252"))
    assert "line 3" in refusal(path) and "--encoding" in refusal(path)
    path = log("click,a\n1,北京\n".encode("gbk"))
    assert parse(path, data.detect(path, encoding="gbk"))["ids"] == [[key("a", "北京")]]


def test_long_line_is_refused_without_being_held(clean, log, small_blocks, monkeypatch):
    monkeypatch.setattr(text_blocks, "MAX_LINE_BYTES", 2000)
    path, progress = log(CLEAN + "x" * 100_000 + "\n1,7,x,1\n"), data.Progress()
    assert "line 5: the line is longer" in refusal(path, data.detect(clean), progress=progress)
    assert progress.bytes_read < 3000
    assert len(parse(path, skip_bad_lines=True)["ids"]) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("click,a\n", "no examples"),
        ("a,b\nx,y\n", "Name it with --label"),
        ("click,label,a\n1,0,x\n", "could be the label"),
        ("click,a,a\n1,x,y\n", "both named 'a'"),
        ("1,x,y\n0,z,w\n", "--columns"),
        ("click,a\n1,0.5\n", "--categorical"),
        ("just some words\nand more\n", "no known format"),
        (b"PK\x03\x04\0\0", "zip archive"),
        (bytes(range(256)), "not text"),
    ],
)
def test_unusable_file_gets_a_plain_message(log, text, message):
    assert message in refusal(log(text))


def test_roles_can_be_named(log):
    path = log("Row,out,w,n,f,junk,tags\na,buy,2,3,0.5,x,p/q\nb,skip,0.5,4,1.5,y,\n")
    roles = {"id": "row", "weight": "w", "numeric": ["n"], "categorical": ["f"], "ignore": ["junk"]}
    layout = data.detect(
        path, label="out", positive="Buy", multi_value="tags", separator="/", **roles
    )
    assert parse(path, layout, text=["Row", "junk"]) == {
        "ids": [[[key("f", "0.5")], [key("tags", "p"), key("tags", "q")]], [[key("f", "1.5")], []]],
        "dense": [[3], [4]],
        "label": [[1], [0]],
        "weight": [2, 0.5],
        "text": [[b"a", b"x"], [b"b", b"y"]],
    }
    header = "row,out,w,n,f,tags\n"
    assert "a third label" in refusal(log(header + "a,maybe,1,1,1,p\n"), layout)
    assert "'w' is negative" in refusal(log(header + "a,buy,-1,1,1,p\n"), layout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"numeric": ["prize"]}, "no column 'prize'. Its columns are click, site"),
        ({"numeric": ["site"], "ignore": ["site"]}, "both as numeric and as ignored"),
        ({"positive": "yes"}, "but not 'yes'"),
        ({"format": "orc"}, "unknown"),
        ({"format": "parquet"}, "not a Parquet file"),
        ({"encoding": "rot13"}, "unknown"),
        ({"delimiter": "ab"}, "one ASCII character"),
        ({"columns": ["a", "b"]}, "has 4 fields"),
    ],
)
def test_wrong_option_is_explained(clean, options, message):
    with pytest.raises(ValueError, match=message):
        data.detect(clean, **options)


def test_sparse_first_row_is_not_taken_for_a_title(log):
    path = log("x,,\ny,z,w\n")
    assert len(parse(path, data.detect(path, columns=list("abc")), labels=False)["ids"]) == 2


def test_table_without_a_header_takes_the_given_names(clean, log):
    path = log(CLEAN.partition("\n")[2])
    layout = data.detect(path, columns=["click", "site", "city", "price"])
    assert parse(path, layout) == parse(clean, layout) == parse(clean)


@pytest.mark.parametrize(
    ("column", "text"),
    [
        (pa.array([7, None], pa.int8()), "7"),
        (pa.array([2**64 - 1, None], pa.uint64()), str(2**64 - 1)),
        (pa.array([7.0, float("nan")]), "7"),
        (pa.array([1e15, None]), "1000000000000000"),
        (pa.array([7.5, None], pa.float32()), "7.5"),
        (pa.array([decimal.Decimal("7.000"), None]), "7"),
        (pa.array(["7.0", ""], pa.large_string()), "7"),
        (pa.array(["7", None]).dictionary_encode(), "7"),
        (pa.array([True, None]), "True"),
        (pa.array([datetime.datetime(2024, 5, 1, 9), None]), "2024-05-01 09:00:00"),
        (pa.array([None, None]), ""),
    ],
)
def test_category_has_one_key_whatever_its_type(tmp_path, log, column, text):
    path = log(f"click,a\n1,{text}\n0,\n")
    pq.write_table(pa.table({"a": column, "click": [True, False]}), tmp_path / "log.parquet")
    layout = data.detect(path, categorical="a")
    assert parse(tmp_path / "log.parquet", layout) == parse(path, layout)


def test_parquet_lists(tmp_path):
    columns = {
        "click": [1, 0, 0],
        "seen": [[3, None, 0], None, []],
        "vector": [[0.5, 1], None, [2, 3]],
        "prices": [[0.5], [1, 2], []],
        "record": [{"a": 1}] * 3,
    }
    pq.write_table(pa.table(columns), tmp_path / "log")
    assert data.detect(tmp_path / "log").names("ignored") == ("record",)
    assert parse(tmp_path / "log") == {
        "ids": [[[key("seen", 3), key("seen", 0)]], [[]], [[]]],
        "dense": [[0.5, 1], [None, None], [2, 3]],
        "floats": [[[0.5]], [[1, 2]], [[]]],
        "label": [[1], [0], [0]],
    }


def test_bad_parquet_is_named(tmp_path, small_blocks):
    path = tmp_path / "log"
    pq.write_table(pa.table({"click": [1] * 100, "user": [1.0] * 99 + [2.0**53]}), path)
    assert refusal(path).startswith(f"{path}, row 100: column 'user'")
    write(path, path.read_bytes()[:-20])
    assert refusal(path).startswith(f"Cannot read {path}")


CELLS = st.sampled_from(["", " ", "7", "7.0", "-0", "1.234", "1e3", "+5", "NA", "nan", "é", "1,5"])


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(["0", "1", " 1", ""]), CELLS, CELLS), max_size=3), st.data()
)
def test_all_three_parsers_agree(tmp_path_factory, rows, draw):
    """The native short cut, pyarrow, and the `csv` module, which an odd quotation mark calls in."""
    delimiter = draw.draw(st.sampled_from("\t;"))
    columns = data.Column("y", "label"), data.Column("a"), data.Column("n", "dense")
    rows = [("y", "a", "n"), ("1", "x", "1"), *rows]
    path = tmp_path_factory.mktemp("agree") / "log"

    def outcome(first_cell):
        text = "\n".join(map(delimiter.join, rows)).replace("x", first_cell)
        progress = data.Progress()
        layout = data.Layout("csv", columns)
        return parse(
            write(path, text), layout, skip_bad_lines=True, progress=progress
        ), progress.problems

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PlainRows, "__call__", lambda *_: None)
        through_pyarrow = outcome("x")
    assert outcome("x") == through_pyarrow == outcome(' "x"')
