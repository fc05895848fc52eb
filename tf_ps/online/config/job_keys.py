"""The keys of a job file."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictStr, model_validator

from tf_ps.config.recipe import ModelName
from tf_ps.online.config.job_tables import table_settings
from tf_ps.online.config.publishing_settings import LiveRows
from tf_ps.releases.schedule import Late, Schedule


def _listed(value: object) -> Any:
    return [value] if isinstance(value, str | int) else value


Count = Annotated[int, Field(ge=1, strict=True)]
Names = Annotated[list[str], BeforeValidator(_listed)]
Task = Literal["binary", "regression"]
Function = Annotated[str, Field(pattern=r"^.+:[A-Za-z_]\w*$")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _may_be_empty(cls, given: object) -> Any:
        """As a section is when all its keys are commented out."""
        return {} if given is None else given

    @model_validator(mode="after")
    def _checked(self) -> Any:
        try:
            self._check()
        except TypeError as error:
            raise ValueError(str(error)) from None
        return self

    def _check(self) -> None:
        """Raises what the fields' types cannot say."""


class Days(_Section):
    start: Any
    end: Any = None
    split_minutes: Count = 5
    splits_per_pass: Count = 1
    hours: tuple[int, int] = (0, 23)

    def _check(self) -> None:
        self.make()

    def make(self) -> Schedule:
        return Schedule(**dict(self))


class Waiting(_Section):
    timeout: float | None = None
    then: Literal["fail", "skip", "partial"] = "fail"
    poll_seconds: float = 10

    def _check(self) -> None:
        self.make()

    def make(self) -> Late:
        return Late(**dict(self))


class _Detection(_Section):
    """The arguments of `data.detect`."""

    format: (
        Literal[
            "criteo",
            "csv",
            "tsv",
            "parquet",
            "jsonl",
            "tfrecord",
            "vw",
            "multislot",
            "slot:value",
            "value:slot",
            "libsvm",
            "libffm",
        ]
        | None
    ) = None
    label: str | list[str] | None = None
    positive: str | None = None
    label_threshold: float | dict[str, float] | None = None
    task: Task | dict[str, Task] | None = None
    weight: str | None = None
    id: str | None = None
    numeric: Names | None = None
    categorical: Names | None = None
    ignore: Names | None = None
    multi_value: Names | None = None
    separator: str | dict[str, str] = "|"
    share: list[str] | list[list[str]] = []
    sequence: dict[str, Count] | None = None
    columns: Names | None = None
    slots: Names | None = None
    data_feed: str | None = None
    prefixes: Names | None = None
    ragged: bool | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    quotes: bool = True
    pipe_command: str | None = None


class Data(_Detection):
    root: str
    template: str = "%Y%m%d/%H%M"
    marker: str | None = "_SUCCESS"
    text: Names = []
    negative_rate: Annotated[float, Field(gt=0, le=1)] = 1
    files_at_once: Count = 4
    skip_bad_lines: bool = False

    def detection(self) -> dict[str, Any]:
        return self.model_dump(include=set(_Detection.model_fields), exclude_defaults=True)


class Rows(_Section):
    min_score: float = 0
    max_unseen_days: int | None = None
    min_delta_score: float = 0

    def _check(self) -> None:
        LiveRows(**dict(self))


class TableKeys(_Section):
    dim: Count
    wide: bool = True
    precision: Literal["float32", "float16", "bfloat16", "int8"] = "float32"
    counts: bool = True
    seed: int | None = None
    padding_id: int | None = 0
    optimizer: str | dict[str, Any] | None = None
    wide_optimizer: str | dict[str, Any] | None = None
    initializer: str | dict[str, Any] | None = None
    wide_initializer: str | dict[str, Any] | None = None
    admission: dict[str, Any] | None = None
    retention: dict[str, Any] | None = None
    score: dict[str, Any] | None = None
    tiering: dict[str, Any] | None = None
    publish: Rows = Rows()

    def _check(self) -> None:
        settings = self.settings(0)
        if self.publish.min_score or self.publish.min_delta_score:
            settings.check_counts("A score in `publish`")

    def settings(self, seed: int) -> Any:
        keys = self.model_dump(exclude={"publish"})
        return table_settings({**keys, "seed": seed if self.seed is None else self.seed})


class Normalisation(_Section):
    decay: Annotated[float, Field(gt=0, le=1)] = 0.999999
    per_batch: bool = False
    epsilon: Annotated[float, Field(gt=0)] = 1e-5
    initial_size: Annotated[float, Field(gt=0)] = 1e4
    scale_and_shift: bool = False


class Network(_Section):
    function: Function | None = None
    arguments: dict[str, Any] = {}
    model: ModelName = "wide-deep"
    table: str | None = None
    tables: dict[str, str] = {}
    tower: list[StrictStr | Count] = [256, 128, 64]
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    batch_norm: bool = False
    experts: Annotated[int, Field(ge=0, le=256, strict=True)] = 0
    cvm: bool = False
    combiner: Literal["sum", "mean", "sqrtn"] = "sum"
    data_norm: Annotated[
        Normalisation | None,
        BeforeValidator(lambda v: {} if v is True else None if v is False else v),
    ] = None

    def _check(self) -> None:
        declared = sorted(self.model_fields_set - {"function", "arguments"})
        if self.function and declared:
            raise ValueError(
                f"`function` builds the network, so move `{declared[0]}` into `arguments`."
            )
        if self.experts and any(isinstance(layer, str) for layer in self.tower):
            raise ValueError("With `experts`, `tower` takes sizes, and no shared network.")
        if self.arguments and not self.function:
            raise ValueError("`arguments` are for a `function`. Name one, or leave them out.")


class Frozen(_Section):
    slots: Names = []
    layers: Names = []


class RareItems(_Section):
    slot: str
    threshold: Annotated[float, Field(gt=0)]
    ratio: Annotated[float, Field(ge=0)]
    table: str | None = None


class Dumping(_Section):
    folder: str
    tensors: Names = []
    ids: str | None = None
    sample: Annotated[float, Field(gt=0, le=1)] = 1
    weights: Names = []
    weights_every: Count = 1

    def _check(self) -> None:
        if not (self.tensors or self.weights):
            raise ValueError("There is nothing to dump. Name `tensors`, `weights` or both.")


class Copying(_Section):
    pairs: list[tuple[str, str]]
    every: Count = 100
    touched_only: bool = True


class PhaseKeys(_Section):
    name: Annotated[str, Field(pattern=r"^\w[\w-]{0,63}$")]
    network: Network = Network()
    data: str | None = None
    slots: Annotated[Names, Field(min_length=1)] | None = None
    batch_size: Count = 256
    optimizer: str | dict[str, Any] = "adam"
    update_tables: bool | list[str] = True
    publish: bool = True
    freeze: Frozen = Frozen()
    rare_items: RareItems | None = None
    stop_on_nan: Names = []
    dump: Dumping | None = None
    copy_tables: Copying | None = None


class Publish(_Section):
    every: Count | None = 6
    save_first_base: bool = False
    keep_bases: Count | None = None


class Checkpoint(_Section):
    every: Count | None = 6
    keep: Count | None = 3


class StartFrom(_Section):
    path: str
    tables: Names | None = None


class JobKeys(_Section):
    output: str
    schedule: Days
    data: Annotated[dict[str, Data], Field(min_length=1)]
    tables: Annotated[dict[str, TableKeys], Field(min_length=1)]
    phases: Annotated[list[PhaseKeys], Field(min_length=1)]
    slots: Annotated[Names, Field(min_length=1)] | None = None
    shared: dict[str, Annotated[list[Count], Field(min_length=1)]] = {}
    late: Waiting = Waiting()
    publish: Publish = Publish()
    checkpoint: Checkpoint = Checkpoint()
    start_from: StartFrom | None = None
    statistics_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    hooks: list[Function] = []
    synchronous: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    storage_options: dict[str, Any] = {}
