"""The layer for many named features."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_ps.graph.ids import check_weights_kind
from tf_ps.layers import table_config
from tf_ps.layers.feature import Feature, mask_of, outputs_of, shapes_of, specs_of
from tf_ps.layers.table_layer import Groups, TableLayer, allow_flattening, check_declared_ids
from tf_ps.layers.table_state import TableState
from tf_ps.ops.filling import check_poolable
from tf_ps.table.table import Table


@dataclass(frozen=True)
class _Ordered:
    """Not a bare dict, which Keras would wrap, and sort when it saves."""

    features: dict[str, Feature]


@keras.saving.register_keras_serializable("tf_ps")
class EmbeddingCollection(TableLayer):
    """Looks up any number of features and tables in one op, with one request to each server.

    Call it as `layer(ids, weights=None)`. `ids` is a dict with a dense, ragged or sparse tensor for
    each feature, and `weights` a dict with one weight for each id, for some of them.

    Args:
        features: A `tf_ps.Feature` under the name of each input.
        concatenate: Gives one tensor, with the features side by side in the order of `features`.
            Each must then give one vector for each example.
        loss_reduction: "sum" if your own code sums the loss over the batch, which ShowAdagrad must
            know. A compiled loss's `reduction` is seen without it.

    Returns:
        A dict with what a `SparseEmbedding` would give for each feature, or `[batch, total]`.

    Raises:
        ValueError: A feature is missing or unknown, or cannot be concatenated.
        TypeError: A feature's ids are not integers.

    Examples:
        >>> items = tf_ps.Table("items", dim=4)
        >>> features = {"item": tf_ps.Feature(items), "history": tf_ps.Feature(items, "mean")}
        >>> layer = tf_ps.layers.EmbeddingCollection(features, concatenate=True)
        >>> layer({"item": np.array([7, 9]), "history": np.array([[7, 8], [7, 0]])}).shape
        TensorShape([2, 8])
    """

    def __init__(
        self,
        features: Mapping[str, Feature],
        concatenate: bool = False,
        *,
        loss_reduction: str = "mean",
        **kwargs: Any,
    ) -> None:
        if not isinstance(features, Mapping) or not features:
            raise ValueError(f"`features` must be a dict of tf_ps.Feature, but is {features!r}.")
        for name, feature in features.items():
            if not isinstance(name, str) or not isinstance(feature, Feature):
                raise TypeError(f"Feature {name!r} must be a named tf_ps.Feature, not {feature!r}.")
            if concatenate and feature.return_wide:
                raise ValueError(
                    f"Feature '{name}' returns two tensors, and cannot be concatenated."
                )
        # Keras loads them by position, which must not depend on the order of the dict.
        tables = list(dict.fromkeys(features[name].table for name in sorted(features)))
        super().__init__(tables, loss_reduction, **kwargs)
        self._ordered, self.concatenate = _Ordered(dict(features)), concatenate
        self.table_states = [TableState.of(table) for table in tables]
        allow_flattening([] if concatenate else self._features())

    @property
    def features(self) -> dict[str, Feature]:
        """The features, by name."""
        return dict(self._ordered.features)

    def _features(self) -> Sequence[Feature]:
        return list(self._ordered.features.values())

    def _requests(self, ids: Any, weights: Any = None, training: bool | None = None) -> Groups:
        self._check_names(ids, weights)
        requests = []
        for name, feature in self.features.items():
            with _naming(name):
                given = (weights or {}).get(name)
                request = self._request(
                    f"Feature '{name}'",
                    feature,
                    ids[name],
                    training,
                    weights=given,
                    features=[name],
                )
                check_poolable(request.ids, feature.combiner, given)
                if given is not None:
                    check_weights_kind(request.ids, given)
                self._check_can_concatenate(feature, request.ids)
            requests.append(request)
        return [requests] if self.concatenate else [[request] for request in requests]

    @tf.autograph.experimental.do_not_convert
    def call(self, ids: Any, weights: Any = None, training: bool | None = None) -> Any:
        lines = self._look_up(ids, weights, training)
        if self.concatenate:
            return tf.cast(lines[0].deep, self.compute_dtype)
        pairs = zip(self.features.items(), lines, strict=True)
        return {
            name: outputs_of(feature, own, self.compute_dtype) for (name, feature), own in pairs
        }

    def _check_names(self, ids: Any, weights: Any = None) -> None:
        names = list(self.features)
        for what, given in (("ids", ids), ("weights", {} if weights is None else weights)):
            if not isinstance(given, Mapping):
                raise TypeError(
                    f"`{what}` must be a dict with the features {names}, not {given!r}."
                )
            if unknown := [name for name in given if name not in names]:
                raise ValueError(
                    f"`{what}` has the unknown feature {unknown[0]!r}. Known: {names}."
                )
        if missing := [name for name in names if ids.get(name) is None]:
            raise ValueError(f"`ids` lacks the feature '{missing[0]}'. It has {list(ids)}.")

    def _check_can_concatenate(self, feature: Feature, ids: Any) -> None:
        shape = tuple(ids.shape)
        per_example = shape[1 : len(shape) - bool(feature.combiner)]
        is_sparse = isinstance(ids, tf.SparseTensor) or getattr(ids, "sparse", False)
        is_one = shape and all(size == 1 for size in per_example)
        if self.concatenate and (not is_one or (is_sparse and not feature.combiner)):
            raise ValueError(
                f"ids of shape {shape} do not give one vector for each example, so they cannot be "
                "concatenated. Give the feature a combiner, or use concatenate=False."
            )

    def compute_mask(self, ids: Any, mask: Any = None) -> Any:
        if self.concatenate:
            return None
        masks = {}
        for name, feature in self.features.items():
            # The mask of a single id would take its whole example out of the loss.
            own = mask_of(feature, ids[name]) if len(ids[name].shape) > 1 else None
            masks[name] = (None, None) if own is None and feature.return_wide else own
        return masks

    def compute_output_spec(
        self, ids: Any, weights: Any = None, training: bool | None = None
    ) -> Any:
        self._check_names(ids, weights)
        for name, feature in self.features.items():
            check_declared_ids(f"feature '{name}'", ids[name])
            with _naming(name):
                self._check_can_concatenate(feature, ids[name])
        dtype = self.compute_dtype
        if self.concatenate:
            shape = self.compute_output_shape({name: one.shape for name, one in ids.items()})
            return keras.KerasTensor(shape, dtype)
        return {name: specs_of(one, ids[name], dtype) for name, one in self.features.items()}

    def compute_output_shape(self, ids_shape: Any) -> Any:
        shapes = {name: shapes_of(one, ids_shape[name]) for name, one in self.features.items()}
        if not self.concatenate:
            return shapes
        return next(iter(shapes.values()))[0], sum(shape[-1] for shape in shapes.values())

    def get_config(self) -> dict[str, Any]:
        tables = [state.table for state in self.table_states]
        features = [
            {**vars(feature), "name": name, "table": tables.index(feature.table)}
            for name, feature in self.features.items()
        ]
        return {
            **super().get_config(),
            "tables": [table_config.describe(self, table) for table in tables],
            "features": [
                {**each, "slots": each["slots"] and [*each["slots"]]} for each in features
            ],
            "concatenate": self.concatenate,
            "loss_reduction": self.loss_reduction,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "EmbeddingCollection":
        config = dict(config)
        tables: list[Table] = [table_config.revive(each) for each in config.pop("tables")]
        features = {}
        for each in map(dict, config.pop("features")):
            name, table = each.pop("name"), tables[each.pop("table")]
            features[name] = Feature(table, **each)
        return cls(features, **config)


@contextmanager
def _naming(feature: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Feature '{feature}': {error}") from None
