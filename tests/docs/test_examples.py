"""The examples and the manual's snippets all run."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from tests.support import run_python

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_softmax_example_learns_with_each_initialiser():
    command = [sys.executable, REPOSITORY / "examples" / "wide_deep_softmax.py", "--servers=2"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["constant", "uniform", "normal"]
    assert min(float(line.split()[-1]) for line in lines) > 0.75


@pytest.fixture
def run_on_ratings(tmp_path, monkeypatch, capsys):
    """Users rate the items of their own group, whose ids need 64 bits, and like the even ones."""
    random = np.random.default_rng(0)
    lines = ["user\titem\trating\ttime"]
    for user in range(120):
        for place in random.permutation(24)[:20]:
            item = 2**60 + 100 * (user % 8) + place
            lines.append(f"{user}\t{item}\t{2 if place % 2 else 5}\t{random.integers(10**6)}")
    (file := tmp_path / "ratings.tsv").write_text("\n".join(lines))

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, str(file), *flags])
        names = runpy.run_path(str(REPOSITORY / "examples" / name), run_name="__main__")
        return names, [float(x) for x in re.findall(r"\d\.\d+", capsys.readouterr().out)]

    return run


@pytest.mark.slow
def test_the_attention_example_learns_both_tasks_with_one_row_for_each_item(run_on_ratings):
    names, (auc, rmse) = run_on_ratings("attention_over_history.py", "--epochs=5")
    assert auc > 0.95 and rmse < 0.75
    assert {table.name: len(table) for table in names["model"].tables} == {
        "users": 120,
        "items": 8 * 24,
    }


@pytest.mark.slow
def test_the_retrieval_example_finds_a_users_own_items_by_their_whole_ids(run_on_ratings):
    pytest.importorskip("keras_rs")
    names, recalls = run_on_ratings("two_tower_retrieval.py", "--embedding", "keras", "table")
    assert len(recalls) == 4 and min(recalls) > 0.9  # at random, 0.11
    assert all(0 <= best[0] - 2**60 - 100 * (user % 8) < 24 for user, best in names["best"].items())


def test_the_files_that_the_manual_names_exist():
    text = "".join(page.read_text() for page in REPOSITORY.glob("docs/*.md"))
    named = re.findall(r"`((?:benchmarks|cc|examples|tests|tf_ps)/[\w/.]+)", text)
    assert len(named) > 30
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


def pages_with_snippets():
    for page in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))):
        if "```python" in page.read_text():
            marks = () if page.stem in ("README", "tables") else pytest.mark.slow
            yield pytest.param(page, marks=marks, id=page.name)


def write_the_logs_that_the_data_page_reads(logs):
    text = "click,age,city,note\n1,31,Oslo,a\n0,45,Lima,b\n"
    for name in ("day1.csv", "20240501/0000/part.csv", "20240501/0005/part.csv"):
        (logs / name).parent.mkdir(parents=True, exist_ok=True)
        (logs / name).write_text(text)
        (logs / name).with_name("_SUCCESS").touch()
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(logs / "day1.csv"), logs / "day7.parquet")


@pytest.mark.parametrize("page", list(pages_with_snippets()))
def test_a_pages_snippets_run_in_order_without_a_warning(page, tmp_path):
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    if page.name == "data.md":
        write_the_logs_that_the_data_page_reads(tmp_path / "logs")
    said = run_python("\n".join(snippets), cwd=tmp_path).stderr
    # Keras 3.16 warns of any mask that a GRU gets, although the GRU uses it.
    assert not re.findall(r".*\wWarning: (?!Layer 'gru').*", said)
