import gc
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tf_ps
from tf_ps import _native
from tf_ps.client.processes import ServerProcesses

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # several processes share a GPU
os.environ.pop("TF_PS_SERVERS", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all of TensorFlow's too."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def quick_start():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def server_root(tmp_path_factory):
    """The --root of the shared servers."""
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="session")
def shared_servers(server_root):
    """Starts a cluster of each size once."""
    started = {}

    def addresses(count):
        if count not in started:
            started[count] = ServerProcesses(count, [f"--root={server_root}"])
        return started[count].addresses

    yield addresses
    for processes in started.values():
        processes.stop()


@pytest.fixture
def on_servers(shared_servers):
    """`on_servers(n)` connects to n real servers, or is embedded for 0. Tables go afterwards."""

    def drop_all(addresses):
        with tf_ps.connect(addresses) as cluster:
            for name in cluster.tables():
                cluster.drop(name)

    with ExitStack() as stack:

        def connect(count):
            if count == 0:
                return tf_ps.embedded()
            stack.callback(drop_all, shared_servers(count))
            return stack.enter_context(tf_ps.connect(shared_servers(count)))

        yield connect


@pytest.fixture(params=[0, 2], ids=["embedded", "servers"])
def cluster(request, on_servers):
    return on_servers(request.param)


@pytest.fixture
def small_pieces():
    """In this process, a small table's upkeep then takes many pieces, as a large one's does."""
    before = _native.swap_rows_in_piece(1)
    yield
    _native.swap_rows_in_piece(before)


@pytest.fixture
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real click logs may not be redistributed, and are absent here")
    return folder


@pytest.fixture
def dtype_policy():
    import keras

    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")
