"""Private members of Keras and TensorFlow, behind names of our own. A test watches each."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.backend.tensorflow.trainer import potentially_ragged_concat
from keras.src.models.functional import Functional
from keras.src.models.model import functional_init_arguments
from keras.src.saving import saving_lib
from keras.src.trainers.data_adapters import get_data_adapter as data_adapter
from keras.src.trainers.data_adapters.array_data_adapter import can_convert_arrays as are_arrays
from keras.src.trainers.data_adapters.array_slicing import train_validation_split
from keras.src.utils.io_utils import print_msg
from tensorflow.core.protobuf import struct_pb2
from tensorflow.python.framework.none_tensor import NoneTensorSpec  # public after 2.18
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import nested_structure_coder

from tf_ps.compat.patching import Patch

__all__ = [
    "Functional",
    "NoneTensorSpec",
    "WatchesSavedModel",
    "all_layers",
    "are_arrays",
    "arrays_given",
    "as_outermost",
    "build_compiled_parts",
    "callbacks_of_fit",
    "check_compiled",
    "data_adapter",
    "decode_specs",
    "encode_specs",
    "excludes_from_weight_decay",
    "file_being_saved",
    "functional_init_arguments",
    "gradient_sources",
    "in_symbolic_scope",
    "in_vectorized_map",
    "in_xla",
    "is_called_by_a_callback",
    "is_called_eagerly",
    "is_fully_built",
    "is_loading_a_model",
    "is_opening_a_file",
    "is_persistent",
    "layers_in_order",
    "learning_rate_of",
    "make_function",
    "metrics_in_order",
    "model_being_cloned",
    "not_trainable",
    "notes_of_model_being_made",
    "notes_on",
    "outermost_layer",
    "potentially_ragged_concat",
    "print_msg",
    "rate_variable",
    "replica_specs",
    "restored_epoch",
    "resume_at",
    "specs_of_batches",
    "step_counter",
    "take_added_losses",
    "trace",
    "track_loss",
    "train_validation_split",
    "training_loss",
    "validates",
]

JIT_FLAG = "_jit_compile"  # of a model; its setter has other effects
MASK = "_keras_mask"
CLIP, SUM_OVER_REPLICAS = "_clip_gradients", "_all_reduce_sum_gradients"  # of an optimiser
MOMENTS = "_moments"  # of BatchNormalization
# If Keras renamed one of these, the override in tf_ps would silently no longer be called.
OVERRIDDEN = {
    keras.Model: ("_compute_loss", "_make_function", "_maybe_symbolic_build"),
    keras.optimizers.Optimizer: ("_backend_update_step",),
}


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


@contextmanager
def as_outermost(model: keras.Layer, training: bool | None = None) -> Iterator[None]:
    """Calls within count as made by the model's own, unless another's call is under way.

    As there, they inherit `training`, and the model's added losses start afresh.
    """
    context = model._get_call_context()
    outer, context.training = getattr(context, "training", None), training
    try:
        yield
    finally:
        context.training = outer
        model._maybe_reset_call_context()


def make_function(model: keras.Model, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A train or test function, which takes its batches from an iterator."""
    return model._make_function(step)


def is_persistent(tape: tf.GradientTape) -> bool:
    return tape._persistent


# Keras' hooks and TensorFlow's gradient functions are not told who calls them, or with what, so the
# functions below look at the stack. Where they can, they look for public functions and arguments.


def _frames() -> list[FrameType]:
    """The outermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))][::-1]


def _calls_of(*functions: Callable[..., Any]) -> list[dict[str, Any]]:
    """The local variables of each of their calls that is under way in this thread."""
    codes = {id(inspect.unwrap(function).__code__) for function in functions}
    return [frame.f_locals for frame in _frames() if id(frame.f_code) in codes]


def _keras_saving_frames() -> list[FrameType]:
    return [f for f in _frames() if f.f_globals.get("__name__") == saving_lib.__name__]


def is_loading_a_model() -> bool:
    """For a hook that loads: true unless `load_weights` can be shown to be its caller."""
    return not _calls_of(keras.saving.load_weights) or bool(_calls_of(keras.saving.load_model))


def is_opening_a_file() -> bool:
    """Within `load_model`, a deep copy or unpickling, which give the model saved weights."""
    return bool(_keras_saving_frames() or _calls_of(keras.saving.load_model))


def file_being_saved() -> str:
    """Empty if it has no name, or that cannot be found."""
    paths = [frame.f_locals.get("filepath") for frame in _keras_saving_frames()]
    path = next((str(path) for path in paths if isinstance(path, str | os.PathLike)), "")
    return os.path.abspath(path) if path and "://" not in path else path


def model_being_cloned() -> keras.Model | None:
    return next((call.get("model") for call in _calls_of(keras.models.clone_model)[::-1]), None)


def notes_of_model_being_made() -> dict[Any, Any] | None:
    """A dict that lasts as long as the outermost `clone_model`, or `from_config` of a model."""
    cloning = inspect.unwrap(keras.models.clone_model).__code__
    for frame in _frames():
        cls = frame.f_locals.get("cls") if frame.f_code.co_name == "from_config" else None
        if frame.f_code is cloning or (isinstance(cls, type) and issubclass(cls, keras.Model)):
            return frame.f_locals.setdefault("tf_ps notes", {})
    return None


def gradient_sources() -> list[list[Any]]:
    """For each gradient that is being taken, what it differentiates towards."""
    calls = _calls_of(tf.GradientTape.gradient, tf.gradients, tf.compat.v1.gradients)
    names = "sources", "xs"
    return [tf.nest.flatten(call[name]) for call in calls for name in names if name in call]


def in_vectorized_map() -> bool:
    return bool(_calls_of(tf.vectorized_map))


def arrays_given() -> list[Any]:
    """The user's inputs: eagerly those of the outermost layer, and otherwise those of `fit` etc."""
    if trace() is None:
        given = [call.get("args") for call in _calls_of(keras.Layer.__call__)[:1]]
    else:
        loops = keras.Model.fit, keras.Model.evaluate, keras.Model.predict
        given = [call.get("x") for call in _calls_of(*loops)[-1:]]
    return [each for each in tf.nest.flatten(given) if hasattr(each, "shape")]


def callbacks_of_fit() -> list[keras.callbacks.Callback]:
    given = [call.get("callbacks") for call in _calls_of(keras.Model.fit)[-1:]]
    return tf.nest.flatten([getattr(each, "callbacks", each) for each in given])


def is_called_by_a_callback() -> bool:
    """Other than to load weights."""
    hooks = (frame for frame in _frames() if frame.f_code.co_name.startswith("on_"))
    by_one = any(isinstance(f.f_locals.get("self"), keras.callbacks.Callback) for f in hooks)
    return by_one and not _calls_of(keras.saving.load_weights)


def layers_in_order(model: keras.Layer) -> list[keras.Layer]:
    """Depth first, as each layer lists its own."""
    inner = model._flatten_layers(include_self=False, recursive=False)
    return [model, *(each for layer in inner for each in layers_in_order(layer))]


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    return model._flatten_layers()


def take_added_losses(model: keras.Layer) -> list[tf.Tensor]:
    """Removes what `add_loss` was given, here and in the layers inside. Regularisers stay."""
    losses = [loss for layer in all_layers(model) for loss in layer._get_own_losses()]
    model._clear_losses()
    return losses


def training_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, weight: Any) -> tf.Tensor:
    """`compute_loss`, whether or not a subclass's takes `training`."""
    return model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=weight, training=True)


def track_loss(model: keras.Model, loss: tf.Tensor, examples: tf.Tensor | int) -> None:
    model._loss_tracker.update_state(loss, sample_weight=examples)


def notes_on(tensor: tf.Tensor) -> dict[str, Any]:
    """The mask and the logits that Keras hangs on a tensor, and that any copy of it lacks."""
    notes = {name: getattr(tensor, name, None) for name in (MASK, "_keras_logits")}
    return {name: note for name, note in notes.items() if note is not None}


def not_trainable(layers: list[keras.Layer]) -> list[Patch]:
    """`trainable = False` for exactly these layers, in a form that can be undone."""
    every = [*layers, *(each for layer in layers for each in layer._trainable_variables)]
    return [(each, "_trainable", False) for each in every]


def is_fully_built(model: keras.Model, compiled: bool = False) -> bool:
    parts = [model._compile_loss, model._compile_metrics] if compiled else []
    return all(part.built for part in (*all_layers(model), *parts) if part is not None)


def build_compiled_parts(model: keras.Model, y: Any, y_pred: Any) -> None:
    """Makes the variables of the compiled losses and metrics."""
    for part in (model._compile_loss, model._compile_metrics):
        if part is not None and not part.built:
            part.build(y, y_pred)


def check_compiled(model: keras.Model, method: str) -> None:
    model._assert_compile_called(method)


def restored_epoch(model: keras.Model) -> int | None:
    """Where BackupAndRestore resumes."""
    return model._initial_epoch


def resume_at(model: keras.Model, epoch: int | None) -> None:
    """From `on_train_begin`, as BackupAndRestore does. It holds for later fits too."""
    model._initial_epoch = epoch


def validates(model: keras.Model, epoch: int, validation_freq: int | list[int]) -> bool:
    return model._should_eval(epoch, validation_freq)


def metrics_in_order(model: keras.Model, logs: dict[str, Any]) -> Any:
    return model._flatten_metrics_in_order(logs)


def step_counter(optimizer: keras.optimizers.Optimizer) -> tf.Variable:
    return optimizer._iterations


def learning_rate_of(optimizer: keras.optimizers.Optimizer) -> Any:
    """A number, or the schedule or function that gives it."""
    rate = optimizer._learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else rate


def rate_variable(optimizer: keras.optimizers.Optimizer) -> keras.Variable | None:
    """What callbacks assign to. A schedule has none."""
    rate = getattr(optimizer, "_learning_rate", None)
    return rate if isinstance(rate, keras.Variable) else None


def excludes_from_weight_decay(optimizer: keras.optimizers.Optimizer) -> bool:
    names = "_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"
    return any(getattr(optimizer, name, None) for name in names)


def specs_of_batches(epoch_iterator: Any, batch: Any) -> Any:
    """From whichever of the two Keras' `_maybe_symbolic_build` was given."""
    if epoch_iterator is not None:
        return epoch_iterator._distributed_dataset.element_spec
    return tf.nest.map_structure(
        lambda leaf: None if leaf is None else tf.type_spec_from_value(leaf), batch
    )


def replica_specs(element_spec: Any) -> Any:
    """One replica's batch, of any size, from a plain or a distributed dataset's spec."""

    def of_any_size(spec: tf.TypeSpec) -> tf.TypeSpec:
        spec = getattr(spec, "_value_specs", [spec])[0]
        return spec if isinstance(spec, NoneTensorSpec) else spec._unbatch()._batch(None)

    return tf.nest.map_structure(of_any_size, element_spec)


def encode_specs(specs: Any) -> bytes:
    """A nest of specs, as a SavedModel stores it."""
    return nested_structure_coder.encode_structure(specs).SerializeToString(deterministic=True)


def decode_specs(encoded: bytes) -> Any:
    return nested_structure_coder.decode_proto(struct_pb2.StructuredValue.FromString(encoded))


def is_called_eagerly(graph: Any) -> bool:
    """Whether the trace of this function began outside any other."""
    return graph is not None and not getattr(graph, "outer_graph", graph).building_function


def in_xla() -> bool:
    """Whether the function that is being traced is one that XLA is to compile."""
    return trace() is not None and control_flow_util.GraphOrParentsInXlaContext(trace())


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
