"""The same rows give the same batches, whichever format they are written in."""

import dataclasses
import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.data.logs import collect, key, parse, shared, write, write_json, write_records
from tf_ps import data

COUNTS = [f"I{i}" for i in range(1, 14)]
CATEGORIES = [f"C{i}" for i in range(1, 27)]


def generated_rows(count=300):
    random = np.random.default_rng(0)

    def row():
        cells = [str(x) for x in random.integers(-2, 5000, 13)]
        cells += [f"{x:08x}" for x in random.integers(2**32, size=26)]
        return [str(random.integers(2))] + ["" if random.random() < 0.2 else c for c in cells]

    return [row() for _ in range(count)]


@pytest.fixture(scope="module", params=["generated", "real"])
def log(request, tmp_path_factory):
    if request.param == "real":
        lines = shared("criteo/test.tsv").read_text().splitlines()[:1500]
        rows = [line.split("\t") for line in lines]
    else:
        rows = generated_rows()
    path = write(
        tmp_path_factory.mktemp("criteo") / "day", "".join("\t".join(r) + "\n" for r in rows)
    )
    return rows, path, collect(data.read(path, batch_size=128))


def test_criteo_has_the_stock_keys_and_raw_numbers(log):
    rows, path, batches = log
    layout = data.detect(path)
    assert (layout.format, list(layout.slots), list(layout.dense)) == ("criteo", CATEGORIES, COUNTS)
    assert batches["label"] == [[float(row[0])] for row in rows]
    assert batches["dense"] == [[float(c) if c else None for c in row[1:14]] for row in rows]
    assert batches["ids"][:5] == [list(map(key, CATEGORIES, row[14:])) for row in rows[:5]]


@pytest.mark.parametrize("form", ["csv", "quoted", "semicolons", "tsv", "parquet", "gzip"])
def test_tables_give_criteos_batches(log, tmp_path, form):
    _, criteo, expected = log
    names, path = ["label", *COUNTS, *CATEGORIES], tmp_path / "log"
    # The counts become floats here, as they do for anyone who uses pandas.
    frame = pd.read_csv(criteo, sep="\t", names=names, dtype=dict.fromkeys(CATEGORIES, str))
    if form == "parquet":
        frame.to_parquet(path)
    elif form == "gzip":
        write(path, gzip.compress(criteo.read_bytes()))
    else:
        options = {"quoted": {"quoting": 1}, "semicolons": {"sep": ";", "decimal": ","}}
        frame.to_csv(path, index=False, **(options | {"csv": {}, "tsv": {"sep": "\t"}})[form])
    assert parse(path) == expected
    assert parse(path, data.detect(criteo)) == expected


NAMED_FORMATS = ["jsonl", "pandas jsonl", "tfrecord", "GZIP", "ZLIB", "frame", "arrow", "vw"]


def saved_as(form, rows, path, label="label"):
    """`rows` are dicts without their missing values. Floats are numeric."""
    if form in ("tfrecord", "GZIP", "ZLIB"):
        return write_records(path, rows, form * form.isupper())
    if form == "jsonl":
        return write_json(path, rows)
    if form == "vw":

        def section(name, value):
            if isinstance(value, float):
                return f"|numbers {name}:{value}"
            return f"|{name} " + " ".join(map(str, value if isinstance(value, list) else [value]))

        lines = [[str(r[label]), *(section(*x) for x in r.items() if x[0] != label)] for r in rows]
        return write(path, "".join(" ".join(line) + "\n" for line in lines))
    frame = pd.DataFrame(rows)
    if form == "pandas jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif form == "csv":
        frame.to_csv(path, index=False)
    elif form == "parquet":
        frame.to_parquet(path)
    return {"frame": frame, "arrow": pa.Table.from_pandas(frame)}.get(form, path)


@pytest.mark.parametrize("form", NAMED_FORMATS)
def test_named_values_give_criteos_batches(log, tmp_path, form):
    rows, criteo, expected = log
    kinds = {"label": int, **dict.fromkeys(COUNTS, float), **dict.fromkeys(CATEGORIES, str)}
    rows = [{n: kinds[n](c) for n, c in zip(kinds, row, strict=True) if c} for row in rows[:200]]
    source = saved_as(form, rows, tmp_path / "log")
    assert parse(source, data.detect(criteo)) == {name: x[:200] for name, x in expected.items()}
    own = data.detect(source)
    assert sorted(own.slots + own.dense) == sorted(CATEGORIES + COUNTS)
    assert parse(source, own) == parse(saved_as("csv", rows, tmp_path / "csv"), own)


@pytest.mark.parametrize("form", ["csv", "parquet", *NAMED_FORMATS])
def test_ratings_shared_keys_and_sequences_in_every_format(tmp_path, form):
    rows = [
        {"rating": 4.1, "item": 5, "seen": [7, 5, 9], "liked": 1, "w": 0.5, "price": 2.5},
        {"rating": 4.0, "item": 7, "seen": [5], "liked": 0, "w": 2.5},
    ]
    source = saved_as(form, rows, tmp_path / "log", label="rating")
    rating = "label" if form == "vw" else "rating"
    options = {"weight": "w", "share": ["item", "seen"], "sequence": {"seen": 2}}
    layout = data.detect(source, label=[rating, "liked"], label_threshold=4.1, **options)
    five, seven, nine = (key("item", value) for value in (5, 7, 9))
    result = parse(source, layout, text=["item", "seen"])
    joint = (layout.column("seen").separator or "|").encode()
    result.pop("id_weights", None)
    assert result == {
        "ids": [[[five], [five, nine]], [[seven], [five]]],
        "dense": [[2.5], [None]],
        "label": [[1, 1], [0, 0]],
        "weight": [0.5, 2.5],
        "text": [
            [b"5", b"[7, 5, 9]" if form == "csv" else joint.join([b"7", b"5", b"9"])],
            [b"7", b"[5]" if form == "csv" else b"5"],
        ],
    }
    layout = data.detect(source, label=rating, task="regression")
    assert parse(source, layout)["label"] == [[np.float32(4.1)], [4]]


def test_libffm_gives_criteos_keys(log, tmp_path):
    _, criteo, expected = log
    lines = [
        f"{int(y)} " + " ".join(f"{i}:{k % 2**64}:1" for i, k in enumerate(row) if k)
        for (y,), row in zip(expected["label"], expected["ids"], strict=True)
    ]
    path = write(tmp_path / "log", "\n".join(lines))
    result, ragged = parse(path), parse(criteo, data.detect(criteo, ragged=True))
    assert data.detect(path).format == "libffm"
    assert (result["ids"], result["label"]) == (ragged["ids"], ragged["label"])


def test_criteo_with_a_title_and_a_delimiter_after_each_row(log, tmp_path):
    _, criteo, expected = log
    assert (
        parse(write(tmp_path / "log", "Day 1\n" + criteo.read_text().replace("\n", "\t\n")))
        == expected
    )


def slot_line(form, label, numbers, keys):
    numbers = ["nan" if x is None else str(x) for x in numbers]
    keys = [k % 2**64 for k in keys]
    if form == "multislot":
        return f"1 {label} 13 {' '.join(numbers)} " + " ".join(f"1 {k}" for k in keys)
    pairs = [("click", label), *(("I", x) for x in numbers)]
    pairs += [(name, k) for name, k in zip(CATEGORIES, keys, strict=True) if k]
    return " ".join(f"{n}:{v}" if form == "slot:value" else f"{v}:{n}" for n, v in pairs)


@pytest.mark.parametrize("form", ["multislot", "slot:value", "value:slot"])
def test_slot_files_give_criteos_batches(log, tmp_path, form):
    _, criteo, expected = log
    rows = zip(expected["label"], expected["dense"], expected["ids"], strict=True)
    path = write(tmp_path / "log", "\n".join(slot_line(form, int(y), *x) for (y,), *x in rows))
    layout = data.detect(path, slots=["click", "I", *CATEGORIES] if form == "multislot" else None)
    assert layout.format == form
    dense = dataclasses.replace(layout, ragged=False)
    assert collect(data.read(path, dense, batch_size=128)) == expected
    assert parse(path, layout) == parse(criteo, data.detect(criteo, ragged=True))


def test_libsvm_gives_criteos_keys_in_one_slot(log, tmp_path):
    _, _, expected = log
    keys = [[k for k in row if k] for row in expected["ids"]]
    lines = [
        f"{2 * int(y) - 1:+d} " + " ".join(f"{k % 2**64}:1" for k in row)
        for (y,), row in zip(expected["label"], keys, strict=True)
    ]
    result = parse(write(tmp_path / "log", "\n".join(lines)))
    assert (result["ids"], result["label"]) == ([[row] for row in keys], expected["label"])


def test_criteo_without_labels_can_be_predicted_but_not_trained_on(log, tmp_path):
    rows, criteo, expected = log
    path = write(tmp_path / "log", "".join("\t".join(row[1:]) + "\n" for row in rows))
    layout, features = data.detect(criteo), {"ids": expected["ids"], "dense": expected["dense"]}
    assert parse(path, layout, labels=False) == parse(criteo, layout, labels=False) == features
    with pytest.raises(ValueError, match="seems to have no labels"):
        parse(path, layout)


@pytest.mark.parametrize(
    ("name", "form", "label", "slots", "examples", "clicks"),
    [
        ("avazu/random10k_10days.csv", "csv", "click", 22, 10_000, 1616),
        ("slots/wide_deep_sample_train.txt", "slot:value", "click", 26, 80, 23),
        ("slots/slot_dnn_demo_10.txt", "value:slot", "1", 270, 10, 4),
        ("slots/mind_valid_varlen.txt", "slot:value", None, 4, 499, 0),
        ("slots/multislot_part-0000.txt", "multislot", "click", 100, 20, 10),
    ],
)
def test_real_files_need_no_options(name, form, label, slots, examples, clicks):
    layout, progress = data.detect(shared(name)), data.Progress()
    assert (layout.format, layout.label, len(layout.slots)) == (form, label, slots)
    parse(shared(name), layout, labels=label is not None, progress=progress)
    assert (progress.examples, progress.positives) == (examples, clicks)
