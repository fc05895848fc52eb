import pytest

import tf_ps
from tests.object_store import object_store  # noqa: F401
from tests.online.jobs import job_keys, write_job, write_logs
from tests.storage.places import calls, gcs_server, libhdfs, place  # noqa: F401


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    return write_logs(tmp_path_factory.mktemp("logs"), days=3)


@pytest.fixture(scope="session")
def finished(logs, tmp_path_factory):
    """The output of two days of the usual job, never stopped. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished")
    tf_ps.online.run(write_job(folder, job_keys(logs)))
    return folder / "output"
