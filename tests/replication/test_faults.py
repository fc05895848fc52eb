"""Servers on machines of their own, which are killed, wiped, paused and cut off."""

import json
import shutil
import sys

import pytest

from tests import jobs
from tests.replication.clusters import needs_etcd
from tests.support import SOAK

pytestmark = [
    pytest.mark.slow,
    needs_etcd,
    pytest.mark.skipif(not (shutil.which("nft") and jobs.own_network()), reason="cannot cut links"),
]


def run(module, *arguments, **options):
    command = [sys.executable, "-m", f"tests.replication.{module}", *arguments]
    return json.loads(jobs.run(command, cwd=jobs.ROOT, **options).stdout.splitlines()[-1])


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("faults", "replicas"), [(8, 2), *(pytest.param(200, n, marks=SOAK) for n in (2, 3))]
)
def test_a_fit_through_faults_ends_with_the_bits_of_one_in_peace(faults, replicas):
    result = run("faulty_fit", faults, replicas, timeout=3500)
    assert (result["same_table"], result["same_tower"]) == (True, True)
    assert result["failovers"] and result["faults"]["disks wiped"]


@pytest.mark.parametrize("faults", [0, pytest.param(40, marks=SOAK)])
def test_every_acknowledged_push_of_four_clients_counts_once_and_is_read_at_once(faults):
    result = run("counting", faults)
    assert (result["errors"], result["wrong_reads"], result["wrong_sums"]) == ([], 0, [])
    assert result["failovers"]


def test_without_the_fence_the_same_check_finds_pushes_lost():
    assert min(run("counting", 0, 0, 1)["wrong_sums"]) < 0
