"""tf-ps-core: the same package as tf-ps, which does not depend on TensorFlow or Keras."""

import runpy
from pathlib import Path

import tomli
from setuptools import find_packages, setup

ROOT = Path("../..")
settings = tomli.loads((ROOT / "pyproject.toml").read_text())
project = settings["project"]

setup(
    name="tf-ps-core",
    version=project["version"],
    description=f"{project['description']}, without TensorFlow",
    license_expression=project["license"],
    python_requires=project["requires-python"],
    install_requires=[
        need for need in project["dependencies"] if not need.startswith(("keras", "tensorflow"))
    ],
    extras_require={
        name: needs for name, needs in project["optional-dependencies"].items() if name != "dev"
    },
    entry_points={"console_scripts": [" = ".join(each) for each in project["scripts"].items()]},
    packages=find_packages(ROOT, include=["tf_ps*"]),
    package_dir={"tf_ps": str(ROOT / "tf_ps")},
    package_data=settings["tool"]["setuptools"]["package-data"],
    **runpy.run_path(str(ROOT / "setup.py"))["NATIVE"],
)
