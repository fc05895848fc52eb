from tests.object_store import object_store  # noqa: F401
from tests.storage.places import calls, gcs_server, libhdfs, nfs, place  # noqa: F401
