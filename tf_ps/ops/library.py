"""Loads the native op library into TensorFlow."""

from pathlib import Path
from types import ModuleType

import keras
import tensorflow as tf

SUPPORTED_TENSORFLOW = "2.18 to 2.22"


def load(path: Path) -> ModuleType:
    try:
        return tf.load_op_library(str(path))
    except tf.errors.OpError as error:
        raise ImportError(
            f"tf_ps's ops do not load in TensorFlow {tf.__version__}: {error.message}\n"
            f"They are made for TensorFlow {SUPPORTED_TENSORFLOW} on Linux. Install one of "
            "those, or reinstall tf_ps if the file is missing."
        ) from None


def check_backend() -> None:
    if (backend := keras.config.backend()) != "tensorflow":
        raise RuntimeError(
            f"tf_ps's layers and models are made of TensorFlow ops, but Keras' backend is "
            f"'{backend}'. Set KERAS_BACKEND=tensorflow before Keras is imported."
        )


native_ops = load(Path(__file__).parent.parent / "libtf_ps_ops.so")
