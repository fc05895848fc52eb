# Bazel builds the native libraries and the C++ tests. Installing tf_ps never needs it.
#
#     bazel test //... --repo_env=PYTHON_BIN_PATH=$PWD/.venv/bin/python
workspace(name = "tf_ps")

load("//cc:tensorflow.bzl", "installed_tensorflow")

installed_tensorflow(name = "tensorflow")
