"""What every model's inputs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_ps.data.layout import listing
from tf_ps.data.progress import quote
from tf_ps.serving.server.query import Query, Refusal, TensorInfo


class Inputs(ABC):
    """Turns queries into a network's tensors.

    Attributes:
        features: What a request must have.
        specs: Of `tensors`.
    """

    features: Mapping[str, TensorInfo]
    specs: Mapping[str, tf.TensorSpec]
    unused: Collection[str] = ()  # what a request may have too

    @abstractmethod
    def tensors(self, queries: Sequence[Query]) -> dict[str, tf.Tensor]:
        """Of all their rows, in order. Raises a Refusal if they cannot be read, or not together."""

    @abstractmethod
    def for_model(self, tensors: Mapping[str, tf.Tensor]) -> Any:
        """Within the graph."""

    @abstractmethod
    def example(self) -> Query:
        """To warm a network with."""

    def check_names(self, query: Query) -> None:
        given = query.columns.keys() | query.context.keys()
        if given == self.features.keys():
            return
        if unknown := given.difference(self.features, self.unused):
            raise Refusal(
                f"The feature {quote(min(unknown))} is unknown. The model takes "
                f"{listing(list(self.features))}."
            )
        if missing := [name for name in self.features if name not in given]:
            raise Refusal(
                f"The request lacks the feature{'s' * (len(missing) > 1)} {listing(missing)}. "
                "Send null for a value that is missing."
            )
