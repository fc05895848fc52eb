import csv
import json

import numpy as np
import pytest

from tests import jobs
from tests.support import run_cli, run_python
from tf_ps.models.runs import generated_log


def summary(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    generated_log.write(folder / "train.csv", 12_000, seed=0)
    generated_log.write(folder / "test.csv", 3000, seed=1)
    return folder / "train.csv", folder / "test.csv"


@pytest.mark.slow
def test_train_predict_and_export_agree(logs, tmp_path):
    train, test = logs
    model = tmp_path / "model"
    result = summary("train", train, "--validation", test, "--servers=2", "--cvm", "--out", model)
    assert result["examples"] == 12_000
    assert result["auc"] > 0.65

    with test.open() as file:
        rows = list(csv.DictReader(file))
    labels = np.array([int(row.pop("click")) for row in rows])
    with (tmp_path / "unlabelled.csv").open("w") as file:
        writer = csv.DictWriter(file, list(rows[0])[::-1])
        writer.writeheader()
        writer.writerows(rows)
    p = np.array(run_cli("predict", model, tmp_path / "unlabelled.csv").stdout.split(), float)
    assert -np.log(np.where(labels, p, 1 - p)).mean() == pytest.approx(result["log_loss"], abs=1e-6)

    run_cli("export", model, tmp_path / "exported")
    serve = """
        import csv, sys
        sys.modules["tf_ps"] = None
        import tensorflow as tf
        rows = list(csv.DictReader(open(sys.argv[2])))
        columns = {name: tf.constant([row[name] for row in rows]) for name in rows[0]}
        columns["price"] = tf.strings.to_number(columns["price"])
        loaded = tf.saved_model.load(sys.argv[1])
        print(*loaded.signatures["serving_default"](**columns)["output_0"].numpy().ravel())
    """
    served = run_python(serve, tmp_path / "exported", tmp_path / "unlabelled.csv").stdout
    np.testing.assert_allclose(np.array(served.split(), float), p, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("click,a\n1,x\n0,y\n1\n", [], "log.csv, line 4"),
        ("click,a\n1,x\n1,y\n", [], "both classes"),
        ("click,a\n1,x\n0,y\n", ["--label=nope"], "nope"),
        ("click,a\n1,x\n0,y\n", ["--validation=absent.csv"], "absent.csv"),
        ("click,a\n1,x\n1,y\n", ["--out=/proc/self/fdinfo"], "Cannot write"),
        ("click,a\n1,x\n1,y\n", ["--log-dir=log.csv/x"], "Cannot write"),
    ],
)
def test_a_mistake_gets_one_message_and_a_status(tmp_path, text, options, message):
    (tmp_path / "log.csv").write_text(text)
    done = run_cli("train", "log.csv", *options, check=False, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith("Error: ")
    assert message in done.stderr.splitlines()[-1]


def test_the_demo_learns_and_says_that_its_log_is_generated(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    done = run_cli("demo")
    assert done.stderr.startswith("This click log is generated")
    assert float(done.stdout.split("AUC")[1].split()[0]) > 0.7


@pytest.mark.slow
@pytest.mark.soak
def test_criteo_is_learned_alike_on_any_number_of_servers(real_data):
    files = real_data / "criteo/train.tsv", "--validation", real_data / "criteo/test.tsv"
    results = [summary("train", *files, "--epochs=2", f"--servers={n}") for n in range(4)]
    assert len({(r["auc"], r["log_loss"], r["rows"], r["examples"]) for r in results}) == 1
    assert results[0]["auc"] >= 0.755
    counts = ",".join(f"I{i}" for i in range(1, 14))
    assert summary("train", *files, "--ignore", counts)["auc"] >= 0.71


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--synchronous"]])
def test_workers_share_the_file_and_save_one_model(logs, tmp_path, flags):
    train, test = logs
    command = [*jobs.TF_PS, "train", train, "--validation", test, "--workers=2", "--json", *flags]
    result = json.loads(jobs.run([*command, "--out", tmp_path]).stdout)
    assert result["examples"] == 12_000 and result["auc"] > 0.65
    with test.open() as file:
        labels = np.array([int(row["click"]) for row in csv.DictReader(file)])
    p = np.array(run_cli("predict", tmp_path, test).stdout.split(), float)
    assert -np.log(np.where(labels, p, 1 - p)).mean() == pytest.approx(result["log_loss"], abs=1e-6)


@pytest.mark.slow
def test_workers_feed_a_heterogeneous_one_and_are_profiled(logs, tmp_path):
    flags = ["--workers=2", "--heter-workers=1", "--micro-batch-size=100", "--device=cpu"]
    flags += [
        "--profile",
        f"--log-dir={tmp_path}",
        "--trace-steps=2,3",
        "--out",
        tmp_path / "model",
    ]
    done = jobs.run([*jobs.TF_PS, "train", logs[0], "--validation", logs[1], *flags, "--json"])
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["examples"] == 12_000
    assert result["auc"] > 0.65
    assert result["profile"][0]["stages"]["copy to device"]["ms"] > 0
    assert result["profile"][0]["verdict"] in done.stderr
    assert len(list(tmp_path.glob("stages-*/plugins/profile/*/*.xplane.pb"))) == 2
    assert len(run_cli("predict", tmp_path / "model", logs[1]).stdout.split()) == 3000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        pytest.param(["--device=GPU:99"], "TensorFlow sees CPU:0", marks=pytest.mark.slow),
        (["--workers=1", "--heter-workers=2"], "may not exceed --workers"),
        (["--workers=2", "--synchronous", "--profile"], "does not go with --profile"),
        (["--trace-steps=1,2"], "needs a --log-dir"),
        (["--trace-steps=5"], "not a range of steps"),
    ],
)
def test_flags_for_the_tower_that_cannot_be_honoured_are_refused(logs, flags, message):
    done = run_cli("train", logs[0], *flags, check=False)
    assert done.returncode
    assert message in done.stderr
