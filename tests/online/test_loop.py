import json
import logging
import math
import shutil
import threading
from datetime import date, datetime, timedelta

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tf_ps
from tests.jobs import wait_until
from tests.online.jobs import (
    EXAMPLES,
    FIRST_DAY,
    bits,
    donefiles,
    job_keys,
    metrics,
    passes,
    saved_rows,
    small_trainer,
    write_job,
    write_pass,
)
from tests.support import column
from tf_ps.online import Hooks, Late, Pass, Phase, Publishing, Schedule, Source, Trainer
from tf_ps.online.input.sources import Awaited, Folders
from tf_ps.releases.artefact import unpack
from tf_ps.storage.folder import Folder

MAY_1, MAY_2, MAY_3 = 1714521600, 1714608000, 1714694400


def hook(**methods):
    return type("Hook", (Hooks,), methods)()


def network(folder, phase):
    described = json.loads((folder / "dnn_plugin" / f"{phase}.json").read_text())["weights"]
    arrays = unpack((folder / "dnn_plugin" / f"{phase}.npz").read_bytes())
    names = ["/".join(each["path"].split("/")[-2:]) for each in described]
    return dict(zip(names, arrays, strict=True))


def test_the_output_is_paddles_tree_with_its_donefiles(finished):
    day = ["0", "2", "base", "delta-1", "delta-2", "delta-3"]
    tree = {p.name: sorted(q.name for q in p.iterdir()) for p in finished.glob("2024*")}
    assert tree == {"20240501": day, "20240502": day, "20240503": ["0", "base"]}
    checkpoints, bases, deltas = donefiles(finished)
    assert checkpoints[1:3] == [
        f"20240501\t{MAY_1}\t/20240501/2/\t2\t0",
        f"20240502\t{MAY_2}\t/20240502/0/\t-1\t0",
    ]
    assert [json.loads(line)["id"] for line in bases] == [*map(str, (MAY_1, MAY_2, MAY_3))]
    assert json.loads(deltas[3]) == {
        "id": str(MAY_2 + 8 * 3600),
        "key": str(MAY_2),
        "input": "/20240502/delta-1/000",
        "monitor_data": "",
        "day": "20240502",
        "pass": "1",
    }
    published = sorted(p.name for p in (finished / "20240502/delta-1/dnn_plugin").iterdir())
    assert published == ["join.json", "join.npz"]


def test_each_pass_has_a_line_and_a_point_in_tensorboard(finished):
    assert passes(finished) == [(day, n, EXAMPLES) for day in (1, 2) for n in (1, 2, 3)]
    lines, board = metrics(finished), EventAccumulator(str(finished / "tensorboard")).Reload()
    assert lines[0]["auc"] < 0.7 < lines[-1]["auc"]  # scored before any training, and then after
    assert lines[-1]["auc"] == lines[-1]["phases"]["join"]["before"]["auc"]
    assert lines[-1]["bucket_error"] is None
    assert set(lines[-1]["phases"]["update"]["training"]) == {"loss", "auc", "copc"}
    for name in ("quality/auc", "calibration/copc", "size/rows", "speed/examples_per_s"):
        points = board.Scalars(name)
        assert [point.step for point in points] == [1, 2, 3, 4, 5, 6]
        assert [p.value for p in points] == pytest.approx([x[name.split("/")[1]] for x in lines])


def test_only_the_update_phase_counts_and_a_day_ends_with_one_decay(finished):
    def site_shows(folder):
        rows = saved_rows(Folder(finished / folder / "000"))
        return rows["show"][rows["slot"] == 2].sum()

    assert site_shows("20240501/2") == 2 * EXAMPLES
    assert site_shows("20240502/0") == site_shows("20240502/base") == 3 * EXAMPLES / 2


def test_the_join_phase_sees_no_click_of_its_own_pass(finished):
    first, second = (network(finished / f"20240501/delta-{n}", "join") for n in (1, 2))
    # Blocks without shows are not counted, and in the first pass no key has any yet.
    counted = first["data_norm/batch_size"] > 100
    assert counted.tolist() == [False] * 16 + [True]
    assert (second["data_norm/batch_size"] > 100).all()


def test_the_first_release_of_a_cold_start_is_no_worse_than_a_coin(finished):
    assert metrics(finished)[1]["log_loss"] < math.log(2)


def test_the_end_of_a_day_shifts_the_mean_of_the_shows_alone(finished):
    before, after = (network(finished / f, "join") for f in ("20240501/delta-3", "20240502/base"))
    name = "data_norm/batch_sum"
    shift = (after.pop(name) - before.pop(name)) / after["data_norm/batch_size"]
    assert shift == pytest.approx(math.log(0.5) * np.array([1, 0, 0, 0] * 4 + [0]))
    assert all(np.array_equal(before[name], after[name]) for name in before)


def test_phases_share_a_sub_network(finished):
    join, update = (network(finished / "20240503/0", name) for name in ("join", "update"))
    assert np.array_equal(join["top_0/kernel"], update["top_0/kernel"])
    assert not np.array_equal(join["logits/kernel"], update["logits/kernel"])


@pytest.mark.slow
def test_stages_come_in_order_and_old_saves_are_deleted(logs, tmp_path):
    calls = []
    stages = [name for name in vars(Hooks) if name.startswith("on_")]
    recorder = hook(**{s: lambda self, *_, s=s: calls.append(s[3:]) for s in stages})
    publishing = Publishing(every=2, keep_bases=1)
    options = dict(publishing=publishing, checkpoint_every=2, keep_checkpoints=2)
    assert small_trainer(tmp_path, logs, 2, [recorder], **options).run() == (date(2024, 5, 3), 0)
    one = ["pass_begin", "scored", "phase_begin", "phase_end"]
    day = [*one, "pass_end", *one, "published", "pass_end", "checkpoint", *one, "pass_end"]
    day += ["day_end", "published", "checkpoint"]
    assert calls == ["start", "checkpoint", *day, *day, "end"]
    assert list(bits(tmp_path)) == ["20240502/2", "20240503/0", "20240503/base"]
    assert not (tmp_path / "20240501").exists()
    # With no base to follow, the first delta was published as one.
    assert [json.loads(line)["pass"] for line in donefiles(tmp_path)[1]] == ["2", "0", "0"]


@pytest.mark.slow
def test_an_open_job_waits_loads_ahead_and_resumes_to_the_bit_after_a_stop(logs, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tf_ps")
    live, output = tmp_path / "live", tmp_path / "stopped"
    write_pass(live, 0, 1)
    second = write_pass(live, 0, 2, marker=False)

    def while_training(self, at, phase):
        if at.number == 1:
            wait_until(lambda: "pass 2 waits for" in caplog.text)
            (second / "_SUCCESS").touch()
            wait_until(self.trainer._feed._coming.done)

    def stop_while_waiting(self, at, record):
        if at.number == 2:
            threading.Timer(0.2, self.trainer.stop).start()

    hooks = [hook(on_phase_begin=while_training, on_pass_end=stop_while_waiting)]
    assert small_trainer(output, live, None, hooks).run() == (FIRST_DAY, 2)
    small_trainer(output, logs).run()
    small_trainer(tmp_path / "whole", logs).run()
    assert bits(output)["20240502/0"] == bits(tmp_path / "whole")["20240502/0"]
    assert passes(output) == passes(tmp_path / "whole")
    assert "Loaded " in caplog.text and "Saved " in caplog.text


def test_late_passes_are_skipped_and_a_day_without_data_evicts_nothing(tmp_path):
    write_pass(tmp_path / "logs", 0, 1)
    write_pass(tmp_path / "logs", 0, 2, marker=False)
    write_pass(tmp_path / "logs", 0, 3, examples=0)
    late = Late(timeout=0, then="skip")
    trainer = small_trainer(tmp_path / "out", tmp_path / "logs", 2, late=late)
    trainer.run()
    assert [examples for *_, examples in passes(tmp_path / "out")] == [EXAMPLES, 0, 0, 0, 0, 0]
    skipped, empty = metrics(tmp_path / "out")[1:3]
    assert (skipped["auc"], skipped["missing"]) == (None, [f"{tmp_path}/logs/20240501/0800"])
    assert empty["missing"] == []
    assert sum(column(trainer.phases[0].tables[0], "show").values()) == 4 * EXAMPLES / 2


def test_a_late_pass_fails_or_is_trained_in_part(tmp_path):
    present = write_pass(tmp_path, 0, 1)
    schedule = Schedule(FIRST_DAY, split_minutes=480, splits_per_pass=2)

    def look(at=Pass(FIRST_DAY, 1), **late):  # noqa: B008
        return Awaited({"data": Folders(tmp_path)}, schedule, Late(**late), at).look()

    assert look() is None and look(timeout=1000, then="skip") is None
    assert look(timeout=0, then="partial").files == {"data": [f"{present}/part.csv"]}
    with pytest.raises(TimeoutError, match="20240501/0800/_SUCCESS did not appear within 0 s"):
        look(timeout=0)
    # Data whose time has not yet come is not late.
    assert look(Pass(date.today() + timedelta(2), 1), timeout=0, then="skip") is None


def test_a_days_passes_cover_its_hours_once():
    schedule = Schedule("2024-05-01", 20240502, split_minutes=30, splits_per_pass=3, hours=(6, 9))
    spans = [schedule.span(at) for at in schedule.after(Pass(FIRST_DAY, 1))]
    assert spans[:3] == [
        (datetime(2024, 5, 1, 7, 30), datetime(2024, 5, 1, 9)),
        (datetime(2024, 5, 1, 9), datetime(2024, 5, 1, 10)),
        (datetime(2024, 5, 2, 6), datetime(2024, 5, 2, 7, 30)),
    ]
    assert len(spans) == 5


def test_a_second_trainer_on_the_same_output_is_refused(logs, tmp_path):
    def try_another(self, at):
        with pytest.raises(tf_ps.TableError, match=r"Another trainer \(process \d+ on "):
            small_trainer(tmp_path, logs).run()
        self.trainer.stop()

    assert small_trainer(tmp_path, logs, hooks=[hook(on_start=try_another)]).run() == (FIRST_DAY, 0)


def test_cvm_after_a_phase_that_counted_the_same_clicks_is_refused(logs, tmp_path):
    trainer = small_trainer(tmp_path, logs)
    (update,) = trainer.phases
    model = tf_ps.models.WideDeep(update.tables[0], tower=[2], cvm=True)
    model.compile("adam", "binary_crossentropy")
    phases = [update, Phase("join", model, update_tables=False)]
    with pytest.raises(ValueError, match="'join' sees CVM columns to which 'own' has just added"):
        Trainer(tmp_path, phases, trainer._sources, trainer.schedule).run()


def test_weights_that_are_not_finite_are_never_published(logs, tmp_path):
    def spoil(self, at, phase, _):
        phase.model.tower.logits.bias.assign([np.nan] if at.number == 2 else [0])

    trainer = small_trainer(
        tmp_path, logs, 1, [hook(on_phase_end=spoil)], publishing=Publishing(every=1)
    )
    with pytest.raises(FloatingPointError, match="logits/bias' of 'own' holds NaN"):
        trainer.run()
    assert list(bits(tmp_path)) == ["20240501/0", "20240501/base"]


def test_passes_cannot_be_renumbered_within_a_day(logs, finished, tmp_path):
    shutil.copytree(finished, tmp_path / "output")
    lines = (finished / "donefile.txt").read_text().splitlines(keepends=True)
    (tmp_path / "output/donefile.txt").write_text("".join(lines[:-1]))
    keys = job_keys(logs)
    keys["schedule"]["splits_per_pass"] = 3
    with pytest.raises(ValueError, match="stopped within 20240502, with passes of 480 minutes"):
        tf_ps.online.run(write_job(tmp_path, keys))


@pytest.mark.slow
def test_phases_have_their_own_data_functions_and_callbacks(logs, tmp_path):
    for number in (1, 2, 3):
        lines = [f"ex{number}-{i} click:{i % 2} 7:{i + 1} 9:500 9:{600 + i % 3}" for i in range(40)]
        folder = tmp_path / f"slots/20240501/{(number - 1) * 8:02d}"
        folder.mkdir(parents=True)
        (folder / "part").write_text("\n".join(lines))
    (tmp_path / "own.py").write_text(
        "import tf_ps\n"
        "def build(parts, width):\n"
        "    table = parts.tables['ids']\n"
        "    return tf_ps.models.WideDeep(table, tower=[width], features=parts.features)\n"
        "class Notes(tf_ps.online.Hooks):\n"
        "    def on_pass_end(self, at, record):\n"
        "        record['note'] = len(self.trainer.phases)\n"
    )
    slots = {
        "root": "slots",
        "template": "%Y%m%d/%H",
        "marker": None,
        "id": "ins_id",
        "text": "ins_id",
    }
    phases = [
        {"name": "csv", "data": "csv", "network": {"table": "features", "tower": [2]}},
        {
            "name": "slots",
            "data": "slots",
            "slots": [9, 7],
            "network": {"function": "own.py:build", "arguments": {"width": 3}},
            "freeze": {"slots": 7},
            "rare_items": {"slot": 7, "threshold": 10, "ratio": 20, "table": "ids"},
            "stop_on_nan": "loss",
            "dump": {"folder": "dump", "tensors": "sample_weight", "ids": "text"},
            "copy_tables": {"pairs": [["ids", "copy"]]},
        },
    ]
    keys = job_keys(
        logs,
        days=1,
        data={"csv": {"root": str(logs), "negative_rate": 0.5}, "slots": slots},
        tables={name: {"dim": 2} for name in ("features", "ids", "copy")},
        phases=phases,
        hooks=["own.py:Notes"],
    )
    tf_ps.online.run(write_job(tmp_path, keys))
    last = metrics(tmp_path / "output")[-1]
    assert (last["note"], last["phases"]["slots"]["examples"]) == (2, 40)
    assert 0 < last["phases"]["csv"]["examples"] < EXAMPLES
    copy, _, ids = (saved_rows(Folder(tmp_path / f"output/20240502/0/00{i}")) for i in range(3))
    assert (ids["key"].tolist(), set(ids["slot"])) == ([500, 600, 601, 602], {9})
    assert np.array_equal(copy["weights"], ids["weights"])
    dumped = dict(
        line.split("\t") for line in (tmp_path / "dump/part-000-00002").read_text().splitlines()
    )
    assert float(dumped["ex3-5"].split(":")[-1]) == pytest.approx(math.log(math.e + 20))


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: Schedule("May 1"), "must be a day such as"),
        (lambda: Schedule(20240502, 20240501), "is before"),
        (lambda: Schedule(20240501, split_minutes=7), "does not divide"),
        (lambda: Late(then="skip"), "give the seconds to wait"),
        (lambda: Phase("a/b", None), "A phase's name"),
        (lambda: Phase("a", keras.Sequential()), "needs a compiled Keras model"),
        (lambda: Source("logs", None), "must come from tf_ps.data.detect"),
        (lambda: small_trainer("out", "logs", source={"template": "%Y%m%d"}), "would both read"),
        (lambda: small_trainer("out", "logs", source={"options": {"seed": 1}}), "takes only"),
    ],
)
def test_bad_arguments_are_refused(make, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        make()


def test_a_job_starts_on_passes_without_examples_and_names_folders_that_it_would_miss(
    tmp_path, caplog
):
    caplog.set_level(logging.INFO, "tf_ps")
    logs = tmp_path / "logs"
    (write_pass(logs, 0, 1) / "part.csv").write_text("")
    write_pass(logs, 0, 2, examples=0)
    shutil.copytree(write_pass(logs, 0, 3), logs / "20240501/1605")
    phases = [{"name": "only", "network": {"tower": []}}]
    tf_ps.online.run(write_job(tmp_path, job_keys(logs, days=1, phases=phases)))
    assert passes(tmp_path / "output") == [(1, 1, 0), (1, 2, 0), (1, 3, EXAMPLES)]
    assert caplog.text.count("No pass reads") == 1 and f"{logs}/20240501/1605. " in caplog.text
    assert "The schedule has ended at 20240502 start." in caplog.text
