"""The points at which callbacks take part in the training step itself.

Keras hands a callback no tensors. So a `fit` with such callbacks gets a train function of its own,
whose step calls these hooks. The model is as it was when that `fit` has ended or failed.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

import keras
import tensorflow as tf

from tf_ps.compat import private_api, taps
from tf_ps.compat.patching import Patch, patched
from tf_ps.data.layout import listing
from tf_ps.errors import TableError
from tf_ps.graph import replicas
from tf_ps.graph.ids import values_of
from tf_ps.layers.table_layer import dense_variables, table_layers, tables_of
from tf_ps.table.table import Table
from tf_ps.training.batch import Batch

Watched = dict[str, list[Any]]  # the tensors under each name that users give

T = TypeVar("T")

_MARK = "tf_ps.StopOnNaN"


class Frozen(NamedTuple):
    layers: Sequence[keras.Layer] = ()
    tables: Sequence[Table] = ()
    slots: frozenset[int] = frozenset()


class Hook:
    """What a callback can ask of a step. Each method is called while the step is traced."""

    _calls_python = False  # from within the step's graph
    _times_steps = False

    def _frozen(self, model: keras.Model) -> Frozen:
        return Frozen()

    def _weigh(self, x: Any, sample_weight: Any) -> Any:
        """The weights for the loss. It runs with the lookup."""
        return sample_weight

    def _checked(self) -> Sequence[str]:
        """The names of tensors that must be finite, or the step raises before it updates."""
        return ()

    def _watched(self) -> Sequence[str]:
        """The names of tensors for `_observe`."""
        return ()

    def _observe(self, watched: Watched) -> None:
        """Runs with the metrics."""

    def _on_trace(self) -> None:
        """For a hook that times steps."""

    def _observe_keys(self, table: Table, keys: tf.Tensor) -> None:
        """Runs with the update, for the keys of each lookup that trains."""


class Plan(NamedTuple):
    """What the hooks ask of the dense step, in a form that another process can be sent."""

    watched: Sequence[str]
    checked: Sequence[str]
    frozen: Sequence[int]  # places among all layers of the model


class Hooks:
    """Those of one `fit`, or else the `plan` of a worker whose dense step this process runs."""

    def __init__(
        self, model: keras.Model, hooks: Sequence[Hook] = (), plan: Plan | None = None
    ) -> None:
        self.model, self.all, self._given_plan = model, tuple(hooks), plan
        self.times_steps = any(hook._times_steps for hook in hooks)

    @functools.cached_property
    def plan(self) -> Plan:
        """Only once the model is built."""
        if self._given_plan is not None:
            return self._given_plan
        checked = [name for hook in self.all for name in hook._checked()]
        watched = [*checked, *(name for hook in self.all for name in hook._watched())]
        frozen = {
            id(i) for f in self._frozen for one in f.layers for i in private_api.all_layers(one)
        }
        layers = private_api.layers_in_order(self.model)
        places = [place for place, layer in enumerate(layers) if id(layer) in frozen]
        return Plan(tuple(dict.fromkeys(watched)), tuple(checked), tuple(places))

    @functools.cached_property
    def _frozen(self) -> list[Frozen]:
        return [hook._frozen(self.model) for hook in self.all]

    def installed(self) -> AbstractContextManager[None]:
        """Around whatever traces the step, or runs it eagerly."""
        return patched(self._settings)

    @functools.cached_property
    def _settings(self) -> list[Patch]:
        if not self.all and self._given_plan is None:
            return []
        layers = private_api.layers_in_order(self.model)
        settings = [taps.on(layer) for layer in layers[1:] if layer.name in self.plan.watched]
        fixed = [layers[place] for place in self.plan.frozen]
        tables = frozenset(table for each in self._frozen for table in each.tables)
        for layer in table_layers(self.model):
            fixed += [layer] * tables.issuperset(tables_of(layer))
            settings += [
                (layer, "frozen_tables", tables),
                (layer, "frozen_slots", frozenset().union(*(each.slots for each in self._frozen))),
                (layer, "key_observers", tuple(hook._observe_keys for hook in self.all)),
            ]
        return settings + private_api.not_trainable(fixed)

    def weigh(self, x: Any, sample_weight: Any) -> Any:
        for hook in self.all:
            sample_weight = hook._weigh(x, sample_weight)
        return sample_weight

    def collect(self, batch: Batch, predictions: Any, loss: tf.Tensor, seen: taps.Seen) -> Watched:
        entries = (part for part in (batch.x, batch.y) if isinstance(part, Mapping))
        named = {
            **{name: value for part in entries for name, value in part.items()},
            "inputs": batch.x,
            "label": batch.y,
            "prediction": predictions,
            "sample_weight": batch.loss_weight,
            "loss": loss,
        }
        return {name: self._find(name, named, seen) for name in self.plan.watched}

    def _find(self, name: str, named: Mapping[str, Any], seen: taps.Seen) -> list[Any]:
        found = seen.get(name) if named.get(name) is None else named[name]
        if flat := [each for each in tf.nest.flatten(found) if each is not None]:
            return flat
        if weights := weights_named(self.model, name):
            return [tf.convert_to_tensor(weight) for weight in weights]
        given = [name for name, value in named.items() if value is not None]
        others = [layer.name for layer in private_api.all_layers(self.model)[1:]]
        raise ValueError(
            f"This step has no tensor {name!r}. Name one of {listing(given)}; a layer that it "
            f"calls ({listing(others)}); or the path of a weight."
        )

    def check(self, watched: Watched) -> list[tf.Tensor]:
        """Nothing, or a 1 that exists only once the checked tensors are finite on all replicas."""
        flags = []
        for name in self.plan.checked:
            floats = [each for each in map(values_of, watched[name]) if each.dtype.is_floating]
            flags.append(tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in floats]))
        if not flags:
            return []
        gate = tf.ones([])
        factors = tf.sign(replicas.summed(tf.where(tf.stack(flags), 1.0, float("nan"))))
        for place, factor in enumerate(tf.unstack(factors)):
            gate = tf.debugging.check_numerics(gate * factor, f"{_MARK} {place}")
        return [gate]

    def observe(self, watched: Watched) -> None:
        for hook in self.all:
            hook._observe(watched)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns a failed check into an error that names the tensor."""
        try:
            yield
        except (tf.errors.OpError, TableError) as error:
            if not (found := re.search(rf"{_MARK}\W+(\d+)", str(error))):
                raise
            raise FloatingPointError(
                f"'{self.plan.checked[int(found[1])]}' holds NaN or Inf, so training stopped "
                "before this step's update. Look for them in the inputs, or lower the learning "
                "rate."
            ) from None


def remembered(model: keras.Model, plain: Any, hooks: Sequence[Hook], make: Callable[[], T]) -> T:
    """The train function for these hooks. Fits with the same ones do not trace it again."""
    made = vars(hooks[0]).setdefault("_train_functions", {})
    if made.get(id(model), ())[:2] != (plain, tuple(hooks)):
        made[id(model)] = plain, tuple(hooks), make()
    return made[id(model)][2]


def weights_named(model: keras.Model, name: str) -> list[keras.Variable]:
    """Those whose path ends in `name`, or has it as a layer."""
    return [w for w in dense_variables(model) if f"/{name}/" in f"/{w.path}/"]
