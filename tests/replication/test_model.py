"""Spin checks protos/replication.pml. Without any one of its safeguards, it must find a loss."""

import re
import shutil
import subprocess

import pytest

from tests.jobs import ROOT
from tests.support import SOAK

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("spin"), reason="needs spin")]


def check(folder, *definitions, optimise="-O0"):
    def run(*command):
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stdout

    run("spin", *(f"-D{each}" for each in definitions), "-a", ROOT / "protos" / "replication.pml")
    run("cc", optimise, "-w", "-DSAFETY", "-DNOREDUCE", "-o", "pan", "pan.c")
    return run("./pan", "-w25")


@pytest.mark.parametrize("terms", [2, pytest.param(3, marks=SOAK)])
def test_no_acknowledged_push_is_lost_and_no_pull_is_stale(tmp_path, terms):
    report = check(tmp_path, f"TERMS={terms}", optimise="-O1")
    assert "errors: 0" in report
    assert "too small" not in report and "not completed" not in report
    assert re.findall(r'state \d+, "(.*)"', report) == ["-end-"]  # every step was taken


@pytest.mark.parametrize("without", ["FENCE", "SWAP", "LEASE", "DOUBT", "WAIT"])
def test_each_safeguard_is_needed(tmp_path, without):
    assert "assertion violated" in check(tmp_path, "TERMS=2", f"NO_{without}")
