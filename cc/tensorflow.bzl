"""The headers of the TensorFlow that a Python interpreter has installed."""

_FIND = """
import importlib.util, sys
spec = importlib.util.find_spec("tensorflow")
print(spec.submodule_search_locations[0]) if spec else sys.exit(1)
"""

_BUILD = """
cc_library(
    name = "c_api_headers",
    hdrs = glob([
        "include/tensorflow/c/**/*.h",
        "include/tensorflow/core/common_runtime/next_pluggable_device/c/*.h",
        "include/tensorflow/core/platform/*.h",
        "include/tsl/platform/*.h",
        "include/xla/tsl/c/*.h",
        "include/xla/tsl/platform/*.h",
    ]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _installed_tensorflow(context):
    python = context.os.environ.get("PYTHON_BIN_PATH", "python3")
    found = context.execute([python, "-c", _FIND])
    if found.return_code:
        fail("{} has no TensorFlow. Name one that has with --repo_env=PYTHON_BIN_PATH=...".format(python))
    context.symlink(found.stdout.strip() + "/include", "include")
    context.file("BUILD", _BUILD)

installed_tensorflow = repository_rule(
    implementation = _installed_tensorflow,
    environ = ["PYTHON_BIN_PATH"],
    local = True,
)
