"""Lets `keras.models.load_model` find tf_ps's classes after a bare `import tf_ps`.

Keras revives only registered classes, and registering them would import TensorFlow. So stand-ins
are registered instead, once Keras is loaded, and each imports its class when a file asks for it.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

HOMES = {
    "ClickMetrics": "tf_ps.metrics",
    "DCN": "tf_ps.models",
    "DeepFM": "tf_ps.models",
    "DataNorm": "tf_ps.layers",
    "EmbeddingCollection": "tf_ps.layers",
    "FeatureKeys": "tf_ps.layers",
    "Functional": "tf_ps.training.model",
    "HierarchicalSigmoid": "tf_ps.layers",
    "NegativeSampling": "tf_ps.layers",
    "NoiseContrastive": "tf_ps.layers",
    "NotPadding": "tf_ps.layers.not_padding",
    "NumericFeatures": "tf_ps.data",
    "SkipGram": "tf_ps.models",
    "SharedOptimizer": "tf_ps.distribute",
    "SlotFeatures": "tf_ps.models.slot_features",
    "SparseEmbedding": "tf_ps.layers",
    "SplitModel": "tf_ps.training.split_model",
    "TaskLoss": "tf_ps.models",
    "WideDeep": "tf_ps.models",
}


class _StandIn:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def from_config(self, *args: Any, **kwargs: Any) -> Any:
        real = getattr(importlib.import_module(HOMES[self.__name__]), self.__name__)
        return real.from_config(*args, **kwargs)


def _register(keras: ModuleType) -> None:
    for name in HOMES:
        keras.saving.get_custom_objects().setdefault(f"tf_ps>{name}", _StandIn(name))


class _AfterKerasLoads(importlib.abc.MetaPathFinder):
    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "keras" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_register(module: ModuleType) -> None:
                load(module)
                _register(module)

            spec.loader.exec_module = load_and_register  # type: ignore[method-assign]
        return spec


def announce() -> None:
    if hasattr(sys.modules.get("keras"), "saving"):
        _register(sys.modules["keras"])
    else:
        sys.meta_path.insert(0, _AfterKerasLoads())
