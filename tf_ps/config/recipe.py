"""The model that `tf-ps train` makes, and its defaults, which `--help` shows without TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

ModelName = Literal["wide-deep", "deepfm", "dcn"]
MODEL_NAMES = get_args(ModelName)

# Chosen on validation splits of four logs; docs/training.md has the method.
DECAY, MIN_COUNT = 4.0, 4


@dataclass(frozen=True)
class Recipe:
    """The fields are the command's flags."""

    model: str = "wide-deep"
    table: str = "features"
    dim: int = 16
    column_dim: Mapping[str, int] | None = None
    precision: str = "float32"
    combiner: str | None = None
    tower: Sequence[int] = (256, 128, 64)
    dropout: float = 0.0
    batch_norm: bool = False
    experts: int = 0
    cvm: bool = False
    learning_rate: float = 1e-3
    table_learning_rate: float | None = None
    seed: int = 0
