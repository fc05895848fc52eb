"""What several test files need."""

import subprocess
import sys
import textwrap
from importlib.metadata import version

import numpy as np
import pytest

from tf_ps.table import transfer

SOAK = pytest.mark.slow, pytest.mark.soak
EDGE_KEYS = [2**31, 2**53 + 1, 2**63, 2**64 - 1]
KERAS = tuple(map(int, version("keras").split(".")[:2]))
opens_a_saved_dense_layer = pytest.mark.skipif(
    KERAS < (3, 16), reason="Keras 3.16 wrote the sample, and older ones refuse its Dense's config"
)


def everything(table):
    """Every byte of every row, optimiser state and marks included, in the order of the keys."""
    blocks = list(transfer.scan(table._placed, with_state=True))
    rows = np.concatenate(blocks)
    return rows[np.argsort(rows["key"])].tobytes()


def column(table, name):
    rows = table.rows()
    return dict(zip(rows["key"].to_pylist(), rows[name].to_pylist(), strict=True))


def train_randomly(table, steps=5, keys=300, seed=0):
    random = np.random.default_rng(seed)
    for _ in range(steps):
        ids = random.integers(1, keys, keys // 2)
        gradients = random.normal(size=(len(ids), table.wide + table.dim))
        table.push(ids, gradients, click=random.random(len(ids)) < 0.3)


def files_with(folder, data):
    return [file for file in folder.rglob("*") if file.is_file() and data in file.read_bytes()]


def run_python(code, *arguments, check=True, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


def run_cli(*arguments, check=True, **options):
    done = run_python("from tf_ps.cli.main import main; main()", *arguments, check=check, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done
