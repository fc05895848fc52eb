"""What a ranking model predicts, and the loss of several such tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_ps.config.checks import number
from tf_ps.data.layout import TASKS, Layout

# It gives the squared error the curvature that the log loss has at even odds, so that one table
# optimiser suits both.
_SQUARED_ERROR_WEIGHT = 1 / 8


@dataclass(frozen=True)
class Task:
    """One column of a model's output and of its labels.

    Args:
        name: The label's name.
        kind: "binary" gives a probability, and "regression" any number.
        weight: Its share in a `TaskLoss`.
        mean: Roughly a regression label's mean. The model learns the standardised label, and
            predicts in the label's own unit.
        scale: Roughly its standard deviation.

    Raises:
        ValueError: The kind is unknown, or a number is out of range.

    Examples:
        >>> click = tf_ps.models.Task("click")
        >>> minutes = tf_ps.models.Task("minutes", "regression", mean=12, scale=20)
        >>> model = tf_ps.models.DCN(tf_ps.Table("ads", dim=4), tasks=[click, minutes])
        >>> model(np.ones((3, 26), np.int64)).shape
        TensorShape([3, 2])
    """

    name: str
    kind: str = "binary"
    _: KW_ONLY
    weight: float = 1.0
    mean: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.kind not in TASKS:
            raise ValueError(f"The kind of {self.name!r} is {self.kind!r}. Use one of {TASKS}.")
        number("weight", self.weight, 0)
        number("mean", self.mean)
        number("scale", self.scale, 1e-30)
        if self.kind == "binary" and (self.mean, self.scale) != (0, 1):
            raise ValueError(f"{self.name!r} is binary, and so takes no `mean` or `scale`.")


def as_tasks(given: Sequence[Task | Mapping[str, Any]]) -> tuple[Task, ...]:
    """From a user, or from a config."""
    is_list = isinstance(given, Sequence) and all(isinstance(x, Task | Mapping) for x in given)
    if not is_list or not given:
        raise TypeError(f"`tasks` must be a list of tf_ps.models.Task, but is {given!r}.")
    return tuple(each if isinstance(each, Task) else Task(**each) for each in given)


def tasks_of(layout: Layout) -> tuple[Task, ...] | None:
    """None for one binary label, which is what a model predicts by default."""
    if [*layout.tasks.values()] in ([], ["binary"]):
        return None
    columns = map(layout.column, layout.labels)
    return tuple(Task(c.name, c.task, mean=c.mean, scale=c.scale) for c in columns)


def loss_for(tasks: Sequence[Task] | None) -> "str | TaskLoss":
    return "binary_crossentropy" if tasks is None else TaskLoss(tasks)


@keras.saving.register_keras_serializable("tf_ps")
class TaskLoss(keras.losses.Loss):
    """The weighted sum of each task's log loss, or of its standardised squared error over 8.

    Labels and predictions are `[batch, tasks]`.

    Args:
        tasks: Those of the model, in the same order.
        name: The loss's name in Keras.

    Raises:
        ValueError: The labels have another number of columns.

    Examples:
        >>> from tf_ps.models import Task, TaskLoss
        >>> loss = TaskLoss([Task("click"), Task("rating", "regression", scale=2)])
        >>> round(float(loss(tf.constant([[1.0, 5.0]]), tf.constant([[0.5, 1.0]]))), 3)
        1.193
    """

    def __init__(self, tasks: Sequence[Task], name: str = "task_loss", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.tasks = as_tasks(tasks)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        y_true = y_true[:, None] if y_true.shape.rank == 1 else y_true
        if y_true.shape[1] not in (None, len(self.tasks)):
            raise ValueError(
                f"The labels must have a column for each of {[task.name for task in self.tasks]}, "
                f"but have the shape {y_true.shape}."
            )
        columns = (tf.unstack(each, len(self.tasks), axis=1) for each in (y_true, y_pred))
        return tf.add_n(list(map(_loss, self.tasks, *columns)))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "tasks": list(map(asdict, self.tasks))}


def _loss(task: Task, label: tf.Tensor, prediction: tf.Tensor) -> tf.Tensor:
    if task.kind == "binary":
        return task.weight * keras.ops.binary_crossentropy(label, prediction)
    return task.weight * _SQUARED_ERROR_WEIGHT * tf.square((prediction - label) / task.scale)
