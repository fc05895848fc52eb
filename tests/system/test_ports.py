"""A port that a flag names is never taken by the same process's socket that picks any."""

import pytest

from tests import jobs
from tests.servers import Server

pytestmark = pytest.mark.skipif(not jobs.own_network(), reason="needs a network namespace")


def start_with_a_named_grpc_port():
    address = f"127.0.0.1:{jobs.rig_next_port()}"
    with Server(address=address) as server:
        assert server.address == address


def start_with_a_named_metrics_port():
    address = f"127.0.0.1:{jobs.rig_next_port()}"
    with Server(f"--metrics={address}", address="127.0.0.1:7000") as server:
        pass
    assert server.events("metrics")[0]["url"] == f"http://{address}/metrics"


@pytest.mark.parametrize("start", [start_with_a_named_grpc_port, start_with_a_named_metrics_port])
def test_a_table_server_picks_another_port_for_data_connections(start):
    jobs.run(jobs.command_for(start))
