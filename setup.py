"""Builds what pyproject.toml cannot describe: the native libraries and the protobuf stubs."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
# From Python 3.12 on, nanobind can keep to the stable ABI, so one wheel serves all later versions.
IS_STABLE = sys.version_info >= (3, 12) and not sysconfig.get_config_var("Py_GIL_DISABLED")

# protoc's own Python output refuses any runtime older than itself, and TensorFlow pins old ones.
STUB = """# Generated from protos/{name}.proto by setup.py.
from google.protobuf import descriptor_pool
from google.protobuf.internal import builder

DESCRIPTOR = descriptor_pool.Default().AddSerializedFile({descriptor!r})
builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
"""


def build_stubs(destination: Path) -> None:
    from google.protobuf.descriptor_pb2 import FileDescriptorSet

    destination.mkdir(parents=True, exist_ok=True)
    for proto in sorted((ROOT / "protos").glob("*.proto")):
        with tempfile.NamedTemporaryFile() as descriptors:
            protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{proto.parent}"]
            outputs = [f"--descriptor_set_out={descriptors.name}", f"--pyi_out={destination}"]
            subprocess.run([*protoc, *outputs, proto.name], check=True)
            (file,) = FileDescriptorSet.FromString(Path(descriptors.name).read_bytes()).file
        stub = STUB.format(name=proto.stem, descriptor=file.SerializeToString())
        (destination / f"{proto.stem}_pb2.py").write_text(stub)


class BuildWithMake(build_ext):
    def run(self) -> None:
        import nanobind

        for program in ("make", os.environ.get("CXX", "c++").split()[0]):
            if shutil.which(program) is None:
                sys.exit(f"tf_ps needs make and a C++17 compiler, and `{program}` was not found.")
        extension = Path(self.get_ext_fullpath("tf_ps._native")).resolve()
        objects = Path("build", "native")
        bindings = objects / f"{sys.implementation.cache_tag}-{nanobind.__version__}"
        source = Path(nanobind.__file__).parent
        shutil.copytree(source, ROOT / bindings / "nanobind", dirs_exist_ok=True)
        subprocess.run(
            [
                *("make", "--no-print-directory", "-C", "cc", f"-j{os.cpu_count()}", "libraries"),
                # make cannot handle spaces in a path, so it sees relative ones only.
                f"OUT=../{objects}",
                f"PYTHON_OUT=../{bindings}",
                f"PYTHON_INCLUDE={sysconfig.get_path('include')}",
                f"PYTHON_FLAGS={'-DPy_LIMITED_API=0x030C0000' if IS_STABLE else ''}",
            ],
            cwd=ROOT,
            check=True,
        )
        build_stubs(extension.parent / "protos")
        built = {extension: bindings / "_native.so"}
        for name in ("libtf_ps_core.so", "libtf_ps_ops.so"):
            built[extension.with_name(name)] = objects / name
        for target, library in built.items():
            # Replaced, not rewritten: a running process may have the old file mapped.
            os.replace(shutil.copy(ROOT / library, target.with_suffix(".new")), target)


NATIVE = {
    "ext_modules": [Extension("tf_ps._native", [], py_limited_api=IS_STABLE)],
    "cmdclass": {"build_ext": BuildWithMake},
    "options": {"bdist_wheel": {"py_limited_api": "cp312"}} if IS_STABLE else {},
}

if __name__ == "__main__":  # packages/core imports this file
    setup(**NATIVE)
