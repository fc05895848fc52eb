"""Every private member of Keras and TensorFlow that tf_ps uses. A test watches each."""

import sys
import traceback
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.models.functional import Functional
from keras.src.models.model import functional_init_arguments
from keras.src.saving import saving_lib

__all__ = [
    "Functional",
    "WatchesSavedModel",
    "all_layers",
    "file_being_saved",
    "functional_init_arguments",
    "in_symbolic_scope",
    "is_loading_a_model",
    "outermost_layer",
    "trace",
]


class WatchesSavedModel(tf.train.experimental.PythonState):
    """State for tf.train.Checkpoint that also learns when it is put into a SavedModel."""

    def on_saved_model(self) -> None:
        """Called then."""

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> Any:
        if save_type == "savedmodel":
            self.on_saved_model()
        return super()._trackable_children(save_type, **kwargs)


def outermost_layer() -> keras.Layer | None:
    """The layer or model whose call is under way in this thread."""
    context = global_state.get_global_attribute("current_call_ctx")
    return None if context is None else context.entry_layer


def _keras_saving_frames() -> list[Any]:
    """Keras' hooks are not told who calls them, or for which file."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [f for f in frames if f.f_globals.get("__name__") == saving_lib.__name__]


def is_loading_a_model() -> bool:
    """Within `load_model` or a copy, as against `load_weights`."""
    return any(f.f_code.co_name.startswith("_load_model_from") for f in _keras_saving_frames())


def file_being_saved() -> str:
    paths = [frame.f_locals.get("filepath") for frame in _keras_saving_frames()]
    return next((str(path) for path in reversed(paths) if path), "")


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    return model._flatten_layers()


def trace(*, through_control_flow: bool = False) -> Any:
    """The graph that is being traced, or None in eager mode.

    With `through_control_flow`, the one around any tf.cond or tf.while_loop.
    """
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while through_control_flow and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph
