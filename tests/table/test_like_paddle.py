import gzip
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import tf_ps
from tests import paddle_recordings as paddle
from tests.support import everything, train_randomly

SAVED = paddle.GOLDEN / "paddle_saved_table"


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-5)  # its text has six digits


@pytest.mark.slow
@pytest.mark.parametrize("name", paddle.NAMES)
def test_shrinks_and_saves_in_all_modes_are_paddles(cluster, tmp_path, name):
    record = paddle.recording(name)
    config = record["config"]
    table = paddle.table_like(config)
    live = {"min_score": config["base_threshold"], "max_unseen_days": config["delta_keep_days"]}
    table.save_base(tmp_path / "start")  # Paddle writes a delta with no base before it
    for number, event in enumerate(record["events"]):
        path = tmp_path / str(number)
        if event["op"] == "train":
            paddle.push_event(table, config, event)
            continue
        if event["op"] == "shrink":
            table._shrink(age=False, evict=True)
            continue
        mode, theirs = event["mode"], paddle.parse_lines(event["rows"])
        if mode in (0, 3):
            table.save(path)
            ours = paddle.as_paddle_lines(tf_ps.Table.open(path, cluster=tf_ps.embedded()))
            table._shrink(age=mode == 3, evict=False)
        else:
            before = paddle.as_paddle_lines(table)
            if mode == 1:
                table.save_delta(path, min_delta_score=config["delta_threshold"], **live)
            else:
                table.save_base(path, **live)
            written = pq.read_table(path).to_pylist()
            ours = {row["key"]: before[row["key"]] for row in written}
            for row in written:
                assert row["weights"] == table.lookup([row["key"]])[0].tolist()
                assert row["delta_score"] == ours[row["key"]][2]
                if mode == 2:  # Paddle clears it before the write has succeeded; we do afterwards
                    ours[row["key"]][2] = 0
        assert ours.keys() == theirs.keys(), (number, mode)
        for key, line in theirs.items():
            show, click = line[3:5]
            # Paddle drops a trained vector whose score has decayed; we keep it.
            dropped = 0.1 * (show - click) + click < config["embedx_threshold"]
            assert_close(ours[key][: len(line)] if dropped else ours[key], line)


@pytest.mark.parametrize("name", [n for n in paddle.NAMES if "sparse_accessor" not in n])
def test_an_imported_table_trains_on_as_paddles_did(cluster, name):
    record = paddle.recording(name)
    table = paddle.table_like(record["config"])
    table.load_paddle(SAVED / f"{record['table_id']:03d}")
    events = record["events"]
    seventh = [i for i, event in enumerate(events) if event["op"] == "train"][6]
    saved = paddle.parse_lines(events[seventh - 3]["rows"])
    assert paddle.as_paddle_lines(table).keys() == saved.keys()
    for key, line in paddle.as_paddle_lines(table).items():
        assert_close(line, saved[key])
    paddle.push_event(table, record["config"], events[seventh])
    ours = paddle.as_paddle_lines(table)
    for key, line in paddle.parse_lines(events[seventh + 2]["rows"]).items():
        assert_close(ours[key][3:], line[3:])


def test_other_rules_and_widths_import(tmp_path):
    (tmp_path / "part-000-00000").write_text(
        f"{2**64 - 1} 3 1 2 30 10 0.5 0.1 0.2 0.81 0.998001 1 2 0.3 0.4 0.729 0.997003\r\n\n"
    )
    adam = tf_ps.Table("t", 2, wide=True, optimizer="adam")
    adam.load_paddle(tmp_path, rule="shared_adam")
    state = [0.3, 0.3, 0.4, 0.4, 0.729, 0.997003]
    assert_close(paddle.as_paddle_lines(adam)[2**64 - 1][10:], [1, 2, *state])
    ftrl = tf_ps.Table("t", 2, wide=True, optimizer="ftrl")
    ftrl.load_paddle(tmp_path, rule="shared_adam")
    assert ftrl.lookup([2**64 - 1]).tolist() == [[0.5, 1, 2]]

    (tmp_path / "part-000-00000").write_text("5 3 0 1 1 0 0.25 9\n6 3 0 1 1 0 0.75 9 0\n")
    scalar = tf_ps.Table("t", 1)
    scalar.load_paddle(tmp_path)
    assert scalar.lookup([5, 6]).tolist() == [[0.25], [0.75]]


def edit(folder, change):
    part = folder / "part-000-00001.gz"
    part.write_bytes(gzip.compress(change(gzip.decompress(part.read_bytes()))))


def truncate(folder):
    part = folder / "part-000-00001.gz"
    part.write_bytes(part.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: edit(f, lambda t: b"\n1 2 3\n" + t),
            "00001.gz, line 2: expected 8 or 12 fields",
        ),
        (lambda f: edit(f, lambda t: b"1 7 0 1 1 x 0 0\n" + t), "line 1: .*'x'"),
        (lambda f: edit(f, lambda t: b"1 7 0 1 1 0 nan 0\n" + t), "line 1: .*not finite"),
        (lambda f: edit(f, lambda t: t[:-3]), "ends inside"),
        (truncate, "00001.gz is truncated"),
        (lambda f: (f / "part-000-00000.gz").unlink(), "lacks shard 0"),
    ],
)
def test_a_bad_paddle_file_is_named_and_changes_nothing(tmp_path, damage, message):
    record = paddle.recording("ps_adagrad")
    folder = shutil.copytree(SAVED / f"{record['table_id']:03d}", tmp_path / "table")
    table = paddle.table_like(record["config"])
    train_randomly(table)
    before = everything(table)
    damage(folder)
    with pytest.raises((ValueError, tf_ps.TableError), match=message):
        table.load_paddle(folder)
    assert everything(table) == before


def test_paddles_key_0_is_not_lost_as_padding():
    with pytest.raises(ValueError, match="padding_id=None"):
        tf_ps.Table("t", 3, wide=True).load_paddle(SAVED / "000")


def saved_as(folder, *parts):
    folder.mkdir(exist_ok=True)
    for shard, rows in enumerate(parts):
        (folder / f"part-000-{shard:05d}").write_text("".join(f"{row}\n" for row in rows))
    return folder


def saves_of(record):
    return [event["rows"] for event in record["events"] if event["op"] == "save"]


def assert_imports(folder, config, rows, common_rows):
    table = paddle.table_like(config, folder.name)
    table.load_paddle(saved_as(folder, rows[:1], [], rows[1:]))
    ours, theirs = paddle.as_paddle_lines(table), paddle.parse_lines(common_rows)
    assert ours.keys() == theirs.keys()
    for key, line in theirs.items():
        assert_close(ours[key], line)


def test_every_save_of_either_accessor_gives_the_same_table(tmp_path):
    """Paddle trained both on the same batches. In a base, every delta_score is a whole number."""
    common = paddle.recording("ps_adagrad")
    double = json.loads((paddle.GOLDEN / "double_accessor.json").read_text())["saves"]
    for number, (rows, expected) in enumerate(zip(double, saves_of(common), strict=True)):
        assert_imports(tmp_path / f"double{number}", common["config"], rows, expected)
        assert_imports(tmp_path / f"common{number}", common["config"], expected, expected)


@pytest.mark.parametrize(("name", "wide"), [("ps_adagrad", 2), ("ps_adam", 5), ("ps_naive", 1)])
def test_rows_in_the_order_of_the_gpu_accessor_import(tmp_path, name, wide):
    def reordered(row):
        key, slot, *rest = row.split()
        always, vector = rest[: 4 + wide], rest[4 + wide :]
        return " ".join([key, *always, slot, "3" if vector else "-1", *vector[3:], *vector[:3]])

    record = paddle.recording(name)
    for number, rows in enumerate(saves_of(record)):
        assert_imports(tmp_path / f"t{number}", record["config"], list(map(reordered, rows)), rows)


@pytest.mark.parametrize(
    ("rows", "show", "doubted"),
    [
        (["42 1 3.5 100 7 0.25 0.5 6048 9.5 0.1 0.2"], 100, False),
        (["42 1 0 100 7 0.25 0.5 6048 9.5 0.1 0.2"], 100, True),
        (["42 1 0 100 7 0.25 0.5 6048", "43 0 0.1 1 0 0.5 0.5 6048"], 101, False),
        (["42 0 0 0 0 0 0 -1", "43 0 0 5 0 0 0 0"], 5, False),
        (["42 7 0 0.5 5 0 0 0"], 5, True),  # of a model that does not use embed_w
    ],
)
def test_a_choice_of_accessor_is_certain_or_is_announced(tmp_path, caplog, rows, show, doubted):
    table = tf_ps.Table("t", 2, wide=True)
    table.load_paddle(saved_as(tmp_path, *([row] for row in rows)))
    assert table.stats()["show"] == show
    assert ("leave doubt" in caplog.text) == doubted


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        # The slot between the counters and the weights.
        (["42 1 3.5 100 7 6048 0.25 0.5 0.1 0.2 9.5"], "line 1: .* is not a whole number"),
        (["42 1 0 100 7 6048 0.25 0.5 0.1 0.2 9.5"], "more clicks than shows"),
        # CtrDymfAccessor with one weight fewer than the table, so as long as the others' lines.
        (["42 1 3.5 100 7 0.25 0.5 6048 1 9.5 0.1"], "another dim"),
        (
            ["42 1 3.5 100 7 0.25 0.5 6048 2 9.5 0.1 0.2", "43 1 3.5 9 7 0.25 0.5 6048 1 9.5 0.1"],
            "00001, line 1: expected 9 or 12",
        ),
        (["42 1 3.5 100 7 0.25 0.5 6048", "43 6048 1 3.5 100 7 0.25 0.5"], "00001, line 1: as a"),
    ],
)
def test_rows_in_another_order_are_refused(tmp_path, rows, message):
    with pytest.raises(ValueError, match=message):
        tf_ps.Table("t", 2, wide=True).load_paddle(saved_as(tmp_path, *([row] for row in rows)))


def test_a_named_accessor_settles_the_doubt(tmp_path, caplog):
    folder = saved_as(tmp_path / "paddle", ["42 1 0 100 7 0.25 0.5 6048"])
    table = tf_ps.Table("t", 2, wide=True)
    for accessor, show in (("CtrDoubleAccessor", 100), ("CtrCommonAccessor", 7)):
        table.load_paddle(folder, accessor=accessor)
        assert table.stats()["show"] == show and not caplog.text
    with pytest.raises(ValueError, match="`accessor` must be one of"):
        table.load_paddle(folder, accessor="double")
