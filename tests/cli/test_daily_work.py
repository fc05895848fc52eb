"""From a first day's file to the next days' work, with the commands run in this process."""

import csv
import io
import json
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

import tf_ps
from tests import jobs as launched
from tests.online import jobs
from tests.support import SOAK, everything, opens_a_saved_dense_layer
from tf_ps.cli.main import commands
from tf_ps.config.recipe import DECAY, MODEL_NAMES, Recipe
from tf_ps.data.passes import Passes
from tf_ps.models.runs import building, small_log
from tf_ps.models.runs.annealing import fit_annealed
from tf_ps.models.runs.model_folder import ModelFolder
from tf_ps.models.runs.rare_keys import wide_only_below

FLAGS = ["--label=click,rating", "--task=rating=regression", "--share=item,history"]
FLAGS += ["--sequence=history=2", "--column-dim=item=3", "--dim=4", "--tower=16,8"]
FLAGS += ["--dropout=0.1", "--batch-size=50", "--learning-rate=0.01"]


pytestmark = pytest.mark.filterwarnings("error:A callback sets the learning rate")


def run(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)


def figures(*arguments):
    done = run(*arguments, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def write_day(path, seed, examples=1000):
    random = np.random.default_rng(seed)
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["user", "item", "history", "price", "click", "rating"])
        for user, item in random.integers(1, 12, (examples, 2)):
            history = "|".join(map(str, random.integers(1, 12, random.integers(4))))
            click = int(random.random() < (0.85 if item % 2 else 0.15))
            rows.writerow(
                [f'u"{user}, é', item, history, f"{random.random():.2f}", click, 100 * user]
            )
    return path


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    return [write_day(folder / f"day{n}.csv", n) for n in (1, 2)]


@pytest.fixture(scope="module")
def first_day(days, tmp_path_factory):
    out = tmp_path_factory.mktemp("first") / "model"
    scored = ["--validation", days[1], "--group=user"]
    return out, figures("train", days[0], *FLAGS, "--epochs=3", "--out", out, *scored)


def test_inspect_gives_each_labels_mean(days):
    flags = ["--label=rating,click", "--task=rating=regression"]
    found, rows = figures("inspect", days[0], *flags), list(csv.DictReader(days[0].open()))
    rating, click = (np.mean([float(row[name]) for row in rows]) for name in ("rating", "click"))
    assert [label["mean"] for label in found["labels"]] == [rating, click]
    assert found["label_rate"] == click
    assert f"label mean:  {rating:.4g} (rating)" in run("inspect", days[0], *flags).stdout


@pytest.mark.slow
def test_evaluate_gives_the_figures_of_validation_and_draws_them(first_day, days, tmp_path):
    model, trained = first_day
    found = figures("evaluate", model, days[1], "--group=User", "--plot", tmp_path / "curves.svg")
    assert found["labels"] == trained["labels"] and found["auc"] == trained["auc"] > 0.8
    assert (found["examples"], found["groups"], trained["examples"]) == (1000, 11, 3000)
    assert found["group_auc"] > 0.8 and found["labels"]["rating"]["rmse"] < 150
    assert f"click (AUC {found['auc']:.4f})" in (tmp_path / "curves.svg").read_text()
    assert "RMSE of rating" in run("evaluate", model, days[1]).stdout


@pytest.mark.slow
def test_kept_columns_join_predictions_back_when_lines_are_skipped(first_day, days, tmp_path):
    model, _ = first_day
    header, *rows = list(csv.reader(days[1].open()))[:6]
    numbered = [[f"r{i}", *row[:4]] for i, row in enumerate(rows)]
    numbered[2][4] = "cheap"
    with (tmp_path / "new.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["request", *header[:4]], *numbered])
    done = run("predict", model, tmp_path / "new.csv", "--keep=request,user", "--skip-bad-lines")
    names, *kept = csv.reader(io.StringIO(done.stdout))
    assert names == ["request", "user", "prediction_click", "prediction_rating"]
    assert [row[:2] for row in kept] == [numbered[i][:2] for i in (0, 1, 3, 4)]
    every = np.loadtxt(
        io.StringIO(run("predict", model, days[1]).stdout), delimiter=",", skiprows=1
    )
    np.testing.assert_allclose(np.float64([row[2:] for row in kept]), every[[0, 1, 3, 4]], 1e-5)

    run("export", model, tmp_path / "exported")
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    raw = {name: tf.constant([row[i] for row in rows]) for i, name in enumerate(header[:4])}
    served = exported.serve(raw | {"price": tf.strings.to_number(raw["price"])})
    np.testing.assert_allclose(served, every[:5], 1e-5)


def state_of(trained):
    model = trained.model
    arrays = [v.numpy().tobytes() for v in (*model.tower.weights, *model.optimizer.variables)]
    return arrays, list(map(everything, trained.tables))


@pytest.mark.slow
def test_resuming_gives_the_bits_of_two_days_in_one_process(first_day, days, tmp_path):
    shutil.copytree(first_day[0], tmp_path / "model")
    done = run("train", days[1], *FLAGS, "--resume", tmp_path / "model", "--servers=2")
    assert done.exit_code == 0 and "replaced" not in done.stderr

    folder = ModelFolder(tmp_path / "model")
    recipe = Recipe(dim=4, column_dim={"item": 3}, tower=[16, 8], dropout=0.1, learning_rate=0.01)
    whole = None
    for day, epochs, decay in ((days[0], 3, DECAY), (days[1], 1, 0)):
        examples, _ = small_log.read_head(passes := Passes(day, folder.layout()), 1000)
        whole = whole or building.build(recipe, folder.layout(), tf_ps.embedded(), examples)
        log = small_log.SmallLog(examples, passes, 50, 0)
        fit_annealed(
            whole, log.batches(np.arange(1000), tf_ps.data.Progress()), 20, epochs, decay, 0
        )
    assert state_of(folder.resume(tf_ps.distribute.Job(), None)) == state_of(whole)
    assert whole.tables[0].stats()["steps"] == 80


@pytest.mark.parametrize(
    "flag", ["--dim=5", "--label-threshold=4", "--model=dcn", "--ignore=price"]
)
def test_resuming_refuses_another_model_or_other_columns(first_day, days, flag):
    done = run("train", days[1], "--resume", first_day[0], flag)
    assert done.exit_code == 2 and f"Leave out {flag.partition('=')[0]}" in done.stderr


def test_no_second_run_saves_into_a_folder_that_is_being_resumed(first_day, days, monkeypatch):
    def second_runs(*_, **__):
        for flag in ("--resume", "--out"):
            with pytest.raises(tf_ps.TableError, match="Another command is changing"):
                run("train", days[1], *FLAGS, flag, first_day[0])
        raise KeyboardInterrupt

    monkeypatch.setattr(ModelFolder, "resume", second_runs)
    assert run("train", days[1], "--resume", first_day[0]).stderr.endswith("Aborted!\n")
    with ModelFolder(first_day[0]).held(is_resumed=True):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag", ["--batch-size=50", "--synchronous", pytest.param("--heter-workers=1", marks=SOAK)]
)
def test_workers_resume_what_one_process_began(first_day, days, tmp_path, flag):
    model, before = first_day
    flags = ["--resume", model, "--out", tmp_path, "--workers=2", "--validation", days[1], flag]
    done = launched.run([*launched.TF_PS, "train", days[1], *flags, "--json"])
    after = json.loads(done.stdout.splitlines()[-1])
    assert after["examples"] == 1000 and after["log_loss"] < before["log_loss"]
    assert after["labels"]["rating"]["rmse"] < 150
    old, new = (ModelFolder(each).load().tables[0].stats() for each in (model, tmp_path))
    assert new["show"] == old["show"] * 4 / 3


@pytest.mark.slow
def test_resuming_on_lasting_servers_keeps_their_rows_or_is_refused(days, tmp_path, on_servers):
    cluster, out = on_servers(2), tmp_path / "model"
    flags = [
        "--label=click",
        "--ignore=rating",
        "--tower=",
        "--servers",
        ",".join(cluster.addresses),
    ]
    figures("train", days[0], *flags, "--epochs=1", "--out", out)
    table = tf_ps.Table.attach("features", cluster=cluster)
    figures("train", days[1], *flags, "--resume", out)
    assert table.stats()["steps"] == 8

    def is_refused(folder):
        before = everything(table), (folder / "model.keras").read_bytes()
        with pytest.raises(tf_ps.TableError, match="would replace its rows"):
            run("train", days[1], *flags, "--resume", folder)
        return (everything(table), (folder / "model.keras").read_bytes()) == before

    # Another model, of as many steps and rows.
    figures("train", days[1], *flags[:3], "--epochs=2", "--out", other := tmp_path / "other")
    assert ModelFolder(other).load().tables[0].stats()["steps"] == 8 and is_refused(other)

    assert figures("tables", "remove", out, "item=3") == {"removed": 1}
    assert is_refused(out)
    assert table.remove(tf_ps.data.keys_of("item", [3])) == 1
    figures("train", days[1], *flags, "--resume", out)

    table.assign([5], np.ones((1, 17)))
    assert "is being replaced" in run("train", days[1], *flags, "--out", out).stderr
    assert table.lookup([5]).min() > 0.999  # a table that has rows gets no decay

    tf_ps.Table.attach("features", cluster=cluster).push([5], np.ones((1, 17)))
    assert is_refused(out)


def test_a_regression_finds_its_unit_beyond_the_first_rows(tmp_path, caplog):
    lines = ["0,new\n"] * 12_000 + [f"{1000 * (i % 5)},u{i % 5}\n" for i in range(12_000)]
    (log := tmp_path / "log.csv").write_text("".join(["y,user\n", *lines]))
    flags = ["--task=regression", "--tower=", "--epochs=2", "--validation", log]
    assert figures("train", log, *flags)["rmse"] < 300  # the mean alone gives 1,414
    assert "do not show its scale" in caplog.text


@pytest.mark.slow
def test_a_later_day_may_lack_a_rare_labels_positives_but_not_every_labels(tmp_path):
    def train(lines, *flags):
        (tmp_path / "log").write_text(lines)
        return figures("train", tmp_path / "log", *flags, tmp_path / "model")

    train("click:1 buy:1 user:1\nclick:0 buy:0 user:2\n", "--label=buy,click", "--tower=", "--out")
    assert train("click:1 buy:0 user:1\nclick:0 buy:0 user:2\n", "--resume")["examples"] == 2
    with pytest.raises(ValueError, match="both classes"):
        train("click:0 buy:0 user:1\n", "--resume")

    arguments = tmp_path / "model", tmp_path / "log"
    assert "No example has a value of usr." in run("predict", *arguments, "--keep=user,usr").stderr
    with pytest.raises(ValueError, match="column of --group"):
        run("evaluate", *arguments, "--group=usr")


@pytest.mark.slow
def test_the_epochs_are_chosen_by_what_the_file_has_to_teach(tmp_path, caplog):
    random, chosen = np.random.default_rng(0), []
    a, b = random.integers(0, 4, (2, 2000))
    for column, click in ((b, (a + b) % 2), (range(2000), random.integers(0, 2, 2000))):
        lines = [f"{y},{i},{j}\n" for y, i, j in zip(click, a, column, strict=True)]
        (tmp_path / "log.csv").write_text("".join(["click,a,b\n", *lines]))
        done = run("train", tmp_path / "log.csv", "--tower=32", "--batch-size=32", "--json")
        chosen.append(json.loads(done.stdout)["epochs"])
        assert f"Chose {chosen[-1]} epoch" in done.stderr
    assert chosen[0] >= 8 and chosen[1] <= 3
    assert "retracing" not in caplog.text


def log_of_long_lists(path):
    """A user's parity decides most clicks, beside a history of 200 items."""
    random = np.random.default_rng(0)
    users, histories = random.integers(1, 50, 6000), random.integers(1, 400, (6000, 200))
    clicks = users % 2 ^ (random.random(6000) < 0.2)
    rows = zip(clicks, users, ("|".join(map(str, each)) for each in histories), strict=True)
    path.write_text("".join(["click,user,history\n", *(f"{y},u{u},{h}\n" for y, u, h in rows)]))
    return path


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Training seems to have diverged")
@pytest.mark.parametrize("model", MODEL_NAMES)
@pytest.mark.parametrize("streamed", [False, True])
def test_every_model_learns_beside_a_long_list(tmp_path, monkeypatch, model, streamed):
    if streamed:
        monkeypatch.setattr(small_log, "MOST_EXAMPLES", 100)
    log = log_of_long_lists(tmp_path / "log.csv")
    flags = [f"--model={model}", "--epochs=2", "--batch-size=64", "--validation", log]
    assert figures("train", log, *flags)["log_loss"] < 0.55  # the user alone gives 0.50


@pytest.mark.slow
def test_the_combiner_is_sqrtn_unless_ids_have_weights_or_a_flag_names_one(tmp_path):
    def combiner(name, text, *flags):
        (tmp_path / name).write_text(text)
        figures("train", tmp_path / name, "--tower=", "--out", tmp_path / "model", *flags)
        return ModelFolder(tmp_path / "model").load().model.get_config()["combiner"]

    lists = "click,tags\n1,a|b\n0,c\n"
    assert combiner("log.csv", lists) == "sqrtn"
    assert combiner("log.csv", lists, "--combiner=mean") == "mean"
    assert combiner("log.libsvm", "1 3:0.5 4:2\n0 3:7\n") == "sum"


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_training_that_diverges_without_a_nan_is_reported(tmp_path, task):
    log = log_of_long_lists(tmp_path / "log.csv")
    flags = ["--tower=", "--epochs=1", "--combiner=sum", "--table-learning-rate=30"]
    with pytest.warns(UserWarning, match="diverged.*'click'.*Lower --table-learning-rate"):
        figures("train", log, f"--task={task}", *flags)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Training seems to have diverged")
def test_a_later_days_larger_amounts_are_not_taken_for_divergence(tmp_path):
    for unit, flags in ((1, ["--task=regression", "--tower=", "--out"]), (20, ["--resume"])):
        lines = [f"{unit * (i % 7)},u{i % 3}\n" for i in range(2000)]
        (tmp_path / "log.csv").write_text("".join(["y,user\n", *lines]))
        scoring = ["--epochs=1", "--batch-size=16", "--validation", tmp_path / "log.csv"]
        found = figures("train", tmp_path / "log.csv", *scoring, *flags, tmp_path / "model")
    assert found["rmse"] > 10 * ModelFolder(tmp_path / "model").layout().column("y").scale


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [[], ["--negative-rate=0.5"]])
def test_the_unit_of_the_weights_does_not_matter_on_any_day(tmp_path, sampling):
    random, log, losses = np.random.default_rng(0), tmp_path / "log.csv", []
    users, weights = random.integers(1, 50, 3000), random.integers(1, 9, 3000)
    clicks = users % 2 ^ (random.random(3000) < 0.2)
    for unit in (2.0**-10, 2.0**7):
        lines = [f"{y},u{u},{unit * w}\n" for y, u, w in zip(clicks, users, weights, strict=True)]
        log.write_text("".join(["click,user,w\n", *lines]))
        flags = ["--weight=w", "--tower=8", "--epochs=2", "--batch-size=32", "--validation", log]
        for day in ("--out", "--resume"):
            losses.append(figures("train", log, *flags, *sampling, day, tmp_path / "m")["log_loss"])
    assert losses[:2] == pytest.approx(losses[2:], abs=1e-6) and max(losses) < 0.55


def counted_log(path):
    """Users who occur 1 to 6 times, of whom half always click."""
    lines = [f"{user % 2},u{user}\n" for user in range(12) for _ in range(user // 2 + 1)]
    path.write_text("".join(["click,user\n", *lines]))
    return path


def counts_with_a_vector(folder, epochs):
    (table,) = ModelFolder(folder).load().tables
    rows = table.rows()
    weights, counts = np.array(rows["weights"].to_pylist()), rows["show"].to_numpy() / epochs
    assert len(weights) == 12 and weights[:, 0].all()
    assert (table.admission, table.score) == (None, tf_ps.Score())
    return sorted(counts[weights[:, 1:].any(axis=1)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "least"), [([], 1), (["--min-count=4"], 4), (["--min-count=6", "--servers=2"], 6)]
)
def test_a_rare_key_gets_no_vector_whatever_its_clicks_until_a_later_day(tmp_path, flags, least):
    log, model = counted_log(tmp_path / "log.csv"), tmp_path / "model"
    small = ["--tower=4", "--batch-size=8", "--epochs=3"]
    trained = figures("train", log, *small, *flags, "--out", model, "--validation", log)
    assert counts_with_a_vector(model, 3) == sorted([*range(least, 7)] * 2)
    assert figures("evaluate", model, log)["log_loss"] == trained["log_loss"]
    assert "for a new model" in run("train", log, "--resume", model, "--min-count=2").stderr
    figures("train", log, "--resume", model)
    assert len(counts_with_a_vector(model, 4)) == 12


@pytest.mark.parametrize(
    "own",
    [
        {"admission": tf_ps.admission.Probability(1)},
        {"retention": tf_ps.Retention(max_bytes=1 << 30)},
        {"score": tf_ps.Score(nonclick=1)},
        {"counts": False},
    ],
)
def test_the_least_count_leaves_a_tables_own_policy_alone(own):
    plain, other = tf_ps.Table("plain", 2, wide=True), tf_ps.Table("other", 2, wide=True, **own)
    with pytest.warns(match="not apply to table 'other'"), wide_only_below(4, 1, [plain, other]):
        for table in (plain, other):
            table.push([7], [[1, 1, 1]])
    assert [table.stats()["full_rows"] for table in (plain, other)] == [0, 1]
    assert other.admission == own.get("admission")


@pytest.mark.slow
def test_the_search_gives_rare_keys_vectors_only_if_they_decide_their_labels(tmp_path):
    random = np.random.default_rng(0)
    users = random.integers(0, 500, 2000)
    rates = {1: users % 2, 4: 0.2 + 0.3 * (users % 2)}
    for min_count, rate in rates.items():
        lines = map("{:d},u{}\n".format, random.random(2000) < rate, users)
        (tmp_path / "log.csv").write_text("".join(["click,user\n", *lines]))
        assert figures("train", tmp_path / "log.csv")["min_count"] == min_count


@pytest.mark.slow
def test_the_run_after_a_killed_one_has_the_usual_optimisers_and_admission(tmp_path):
    log = counted_log(tmp_path / "log.csv")
    with tf_ps.local_cluster(1) as cluster:
        flags = ["--tower=4", "--servers", cluster.addresses[0], "--table=t"]
        command = [*launched.TF_PS, "train", log, *flags]
        with subprocess.Popen([*command, "--epochs=100000", "--min-count=4"]) as killed:
            try:
                while "t" not in cluster.tables() or not len(tf_ps.Table.attach("t")):
                    assert killed.poll() is None
                    time.sleep(0.1)
            finally:
                killed.kill()
        assert tf_ps.Table.attach("t").admission
        subprocess.run(command, check=True)
        subprocess.run([*command, "--table=new", "--decay=0"], check=True)
        table, new = tf_ps.Table.attach("t"), tf_ps.Table.attach("new")
        assert not table.optimizer.dense_decay
        assert (table.optimizer, table.wide_optimizer) == (new.optimizer, new.wide_optimizer)
        assert (table.admission, table.score) == (None, tf_ps.Score())
        assert table.stats()["full_rows"] == 12


@pytest.mark.slow
def test_a_large_log_is_streamed_once_without_decay(days, monkeypatch, tmp_path):
    monkeypatch.setattr(small_log, "MOST_EXAMPLES", 999)
    flags = ["--label=rating", "--label-threshold=600", "--tower=", "--validation", days[1]]
    result = figures("train", days[0], *flags, "--out", tmp_path)
    assert (result["epochs"], result["examples"]) == (1, 1000) and result["auc"] > 0.9
    (table,) = ModelFolder(tmp_path).load().tables
    assert table.stats()["steps"] == 4
    assert np.array_equal(table.lookup([5]), tf_ps.Table("new", 16, wide=True).lookup([5]))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["model_v1", "model_v2"])
@opens_a_saved_dense_layer
def test_a_released_model_folder_predicts_and_resumes(version, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats" / version, tmp_path / "sample")
    expected = json.loads((folder / "expected.json").read_text())
    found = run("predict", folder / "model", folder / "log.csv").stdout
    np.testing.assert_allclose(np.float64(found.split()), expected["predictions"], atol=1e-6)
    figures("train", folder / "log.csv", "--resume", folder / "model")
    resumed = ModelFolder(folder / "model").resume(tf_ps.distribute.Job(), None)
    steps = resumed.tables[0].stats()["steps"], int(resumed.model.optimizer.iterations)
    assert steps == (expected["steps"] + 1,) * 2


@pytest.mark.slow
def test_an_online_job_of_several_tasks_is_evaluated_applied_and_exported(tmp_path):
    for number in (1, 2, 3):
        folder = jobs.write_pass(tmp_path / "logs", 0, number)
        day = write_day(folder / "part.csv", number, 600)
    data = {"root": "logs", "label": ["click", "rating"], "task": {"rating": "regression"}}
    data |= {"share": ["item", "history"], "sequence": {"history": 2}}
    network = {"model": "dcn", "tower": [6, 4], "experts": 2, "table": "main", "data_norm": True}
    network |= {"tables": {"item": "items"}, "dropout": 0.1}
    phase = {"name": "rank", "network": network, "batch_size": 20, "freeze": {"slots": ["history"]}}
    phase["optimizer"] = {"type": "adam", "learning_rate": 0.02}
    keys = jobs.job_keys("", days=1, data=data, slots=None, shared={}, phases=[phase])
    keys["tables"] = {"main": {"dim": 2}, "items": {"dim": 3}}
    with tf_ps.embedded():
        tf_ps.online.run(jobs.write_job(tmp_path, keys))
    output = tmp_path / "output"
    first, _, last = jobs.metrics(output)
    assert last["auc"] > 0.8 and last["tables"]["items"] == 11
    assert last["labels"]["rating"]["rmse"] < 0.5 * first["labels"]["rating"]["rmse"]

    found = figures("evaluate", output, day)
    assert found["auc"] > 0.8 and found["labels"]["rating"]["rmse"] < 150
    rows = list(csv.DictReader(io.StringIO(run("predict", output, day, "--keep=rating").stdout)))
    errors = [float(row["rating"]) - float(row["prediction_rating"]) for row in rows]
    assert np.abs(errors).mean() == pytest.approx(found["labels"]["rating"]["mae"], rel=1e-4)
    run("export", output, tmp_path / "exported")
    exported, row = (
        tf.saved_model.load(str(tmp_path / "exported")),
        next(csv.DictReader(day.open())),
    )
    raw = {name: tf.constant([row[name]]) for name in ("user", "item", "history")}
    served = exported.serve(raw | {"price": tf.constant([float(row["price"])])})
    assert float(served[0, 0]) == pytest.approx(float(rows[0]["prediction_click"]), abs=1e-5)
