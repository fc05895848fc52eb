"""Lets pickles of earlier releases load. They name a class by the module that it was in."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "cluster": "client",
    "cluster.cluster": "client.cluster",
    "cluster.job": "jobs.job",
    "data.skip_grams": "word2vec.skip_grams",
    "data.vocabulary": "word2vec.vocabulary",
    "distribute.shared_optimizer": "distribute.asynchronous.shared_optimizer",
    "layers.hierarchical_sigmoid": "word2vec.layers.hierarchical_sigmoid",
    "layers.negative_sampling": "word2vec.layers.negative_sampling",
    "layers.noise_contrastive": "word2vec.layers.noise_contrastive",
    "models.skip_gram": "word2vec.skip_gram",
    "online.follower": "serving.follower",
    "online.publishing_settings": "online.config.publishing_settings",
    "online.schedule": "releases.schedule",
    "online.serving": "serving.serving_model",
    "online.sources": "online.input.sources",
    "settings": "config",
    "settings.admission": "config.admission",
    "settings.initializer": "config.initializer",
    "settings.optimizers": "config.optimizers",
    "settings.retention": "config.retention",
    "settings.snapshots": "config.snapshots",
    "settings.table_settings": "config.table_settings",
    "training.copying": "callbacks.copy_tables",
    "training.dumping": "callbacks.dump",
    "training.freezing": "callbacks.freeze",
    "training.rare_items": "callbacks.rare_items",
    "training.stage_report": "callbacks.stage_report",
    "training.summed_metrics": "metrics.summed_metrics",
    "training.watching": "callbacks.watching",
    "vectors": "word2vec",
    "vectors.word_vectors": "word2vec.word_vectors",
}


class _OldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _dot, inner = name.partition(".")
        is_moved = package == "tf_ps" and inner in _MOVED
        return importlib.util.spec_from_loader(name, self, is_package=True) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(f"tf_ps.{_MOVED[module.__name__.partition('.')[2]]}")
        vars(module)["__getattr__"] = lambda name: getattr(home, name)


def announce() -> None:
    sys.meta_path.append(_OldModules())
