"""`tf-ps inspect`, and the data flags that it shares with the other commands."""

import json
import subprocess
import sys

import click
import numpy as np
import pytest
from click.testing import CliRunner

from tests.data.logs import collect, shared, write
from tf_ps.cli.inspect import inspect
from tf_ps.cli.options.data_options import data_options
from tf_ps.data import detect
from tf_ps.data.summary import DistinctCounter


def run(*arguments, command=inspect):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_report(tmp_path):
    path = write(
        tmp_path / "log", "out,[bold]a,tags,n\nbuy,x,p|q|r,-2\nno,x,,\nno,,p,9\nno,y,,\nbad"
    )
    flags = ["--label", "out", "--positive", "buy", "--numeric", "n", "--skip-bad-lines"]
    report = json.loads(run(path, *flags, "--json").splitlines()[-1])
    assert (report["examples"], report["skipped_lines"], report["label_rate"]) == (4, 1, 0.25)
    slots = [
        (s["name"], s["coverage"], s["values_per_example"], s["distinct"]) for s in report["slots"]
    ]
    assert slots == [("[bold]a", 0.75, 0.75, 2), ("tags", 0.5, 1, 3)]
    assert report["numeric"] == [{"name": "n", "coverage": 0.5, "min": -2, "max": 9}]
    assert report["keys"] == 5 and report["table_bytes"] == 5 * 121
    text = run(path, *flags)
    assert text.count("[bold]a") == 2 and "label rate:  25%" in text
    assert "only one class" in run(path, *flags, "--limit", 1)


def test_key_in_two_slots_is_one_row(tmp_path):
    report = json.loads(run(write(tmp_path / "log", "a:1 b:1\na:2 b:1\n"), "--json"))
    assert (report["keys"], report["label_rate"]) == (2, None)


def test_every_real_slot_file_can_be_inspected():
    paths = sorted(shared("slots").glob("*.txt"))
    assert len(paths) == 4
    for path in paths:
        assert json.loads(run(path, "--json"))["examples"] == len(path.read_text().splitlines())


@pytest.mark.parametrize("distinct", [1, 4095, 300_000])
def test_distinct_count_is_exact_and_then_close(distinct):
    hashes = np.random.default_rng(0).integers(2**64, size=distinct, dtype=np.uint64)
    counter = DistinctCounter(4096)
    for part in np.array_split(np.tile(hashes, 2), 7):
        counter.add(part)
    assert counter.exact == (distinct < 4096)
    assert counter.count() == pytest.approx(distinct, rel=0 if counter.exact else 0.05)


def test_prediction_may_override_the_dialect_of_a_saved_layout(tmp_path):
    layout = detect(write(tmp_path / "train", "click,a,n\n1,x,0.5\n"))
    path = write(tmp_path / "new", "n^a\n1.234^x\n")

    @click.command()
    @data_options(detects=False, trains=False)
    def predict(data):
        click.echo(collect(data.read([path], layout, batch_size=1, labels=False))["dense"])

    assert run("--delimiter", "^", "--decimal", ",", command=predict) == "[[1234.0]]\n"


def test_help_loads_no_heavy_library():
    script = "import sys, tf_ps.cli.inspect; print({'tensorflow', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
