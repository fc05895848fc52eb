"""Makes a trainer of a job file, and runs it."""

import hashlib
import inspect
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from tf_ps.callbacks import CopyTables, Dump, Freeze, StopOnNaN, WeighRareItems
from tf_ps.compat import private_api
from tf_ps.config.table_settings import TableSettings
from tf_ps.config.user_code import module_named
from tf_ps.data.detection.detect import detect
from tf_ps.data.layout import Layout, listing
from tf_ps.data.progress import NoExamples
from tf_ps.distribute.sync.strategies import synchronous_strategy
from tf_ps.jobs.job import Job, current_job
from tf_ps.metrics.summed_metrics import ClickMetrics
from tf_ps.models.runs.building import STEPS_PER_CALL, show_source
from tf_ps.models.slot_embedding import SlotEmbedding
from tf_ps.models.slot_features import SlotFeatures
from tf_ps.models.tasks import loss_for, tasks_of
from tf_ps.online import networks
from tf_ps.online.config.job_file import JobFile
from tf_ps.online.config.job_keys import PhaseKeys
from tf_ps.online.config.job_tables import typed
from tf_ps.online.config.publishing_settings import LiveRows, Publishing
from tf_ps.online.heterogeneous import from_chief
from tf_ps.online.hooks import Hooks
from tf_ps.online.input.sources import READ_OPTIONS, Awaited, Folders, Source
from tf_ps.online.output.lock import owning
from tf_ps.online.phase import Phase
from tf_ps.online.trainer import Trainer
from tf_ps.releases.artefact import Artefact
from tf_ps.releases.donefiles import Donefiles
from tf_ps.releases.schedule import Pass
from tf_ps.releases.store import Store
from tf_ps.table.table import Table, change_policy, table_from_settings

logger = logging.getLogger("tf_ps")


def run(job_file: str | os.PathLike[str]) -> Pass:
    """Runs a job file as `tf-ps online` does, in the present job and with its default cluster.

    Args:
        job_file: The path of the YAML file.

    Returns:
        The point that is checkpointed when the schedule ends or the job is stopped.

    Raises:
        ValueError: The file has a mistake, which the message names with its key.

    Examples:
        >>> _ = pathlib.Path("job.yaml").write_text('''
        ... output: trained
        ... schedule: {start: 2024-05-01, end: 2024-05-01, split_minutes: 1440}
        ... data: {root: logs, template: "%Y%m%d"}
        ... tables: {features: {dim: 4}}
        ... phases: [{name: ranker, network: {tower: [8]}}]
        ... ''')
        >>> tf_ps.online.run("job.yaml").day_name
        '20240502'
    """
    file = JobFile.read(job_file)
    keys, job = file.keys, current_job()
    for note in file.notes if job.is_chief else ():
        logger.warning("%s", note)
    if keys.synchronous and job.heter_workers:
        raise file.refusal(("synchronous", "cannot be combined with a heterogeneous worker."))
    is_mirrored = keys.synchronous and job.workers > 1
    strategy = synchronous_strategy(job) if is_mirrored else tf.distribute.get_strategy()
    check_code(file)
    output = Store(file.resolve(keys.output), keys.storage_options)
    # The lock comes first: making a table sets its policy on servers that a running job may use.
    with owning(output, job) as done:
        sources = _sources(file, output, done, job)
        keras.utils.set_random_seed(keys.seed)
        tables = {
            name: _table(name, each.settings(keys.seed)) for name, each in keys.tables.items()
        }
        with strategy.scope():
            shared = {
                name: networks.hidden_layers(each, name) for name, each in keys.shared.items()
            }
            phases = [
                _phase(file, f"phases[{i}]", each, sources[file.source_of(each)], tables, shared)
                for i, each in enumerate(keys.phases)
            ]
        rows = {name: LiveRows(**dict(each.publish)) for name, each in keys.tables.items()}
        return Trainer(
            output.root,
            phases,
            sources,
            keys.schedule.make(),
            publishing=Publishing(**dict(keys.publish), rows=rows),
            checkpoint_every=keys.checkpoint.every,
            keep_checkpoints=keys.checkpoint.keep,
            late=keys.late.make(),
            statistics_decay=keys.statistics_decay,
            start_from=file.resolve(keys.start_from.path) if keys.start_from else None,
            start_tables=keys.start_from.tables if keys.start_from else None,
            tables=list(tables.values()),
            seed=keys.seed,
            hooks=[_hooks(file, place) for place in range(len(keys.hooks))],
            storage_options=keys.storage_options,
        )._run(done)


def check_code(file: JobFile) -> None:
    """What only Keras and the user's modules can tell."""
    for place, phase in enumerate(file.keys.phases):
        with _at(file, f"phases[{place}].optimizer"):
            _optimizer(phase.optimizer)
        if phase.network.function:
            with _at(file, f"phases[{place}].network.function"):
                name = phase.network.function
                _check_call(name, _find(file, name), ["parts"], phase.network.arguments)
    for place, name in enumerate(file.keys.hooks):
        with _at(file, f"hooks[{place}]"):
            _check_call(name, _find(file, name), [], {})


@contextmanager
def _at(file: JobFile, key: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, TypeError, ValueError) as error:
        raise file.refusal((key, str(error))) from error


def _find(file: JobFile, name: str) -> Callable[..., Any]:
    where, _, attribute = name.rpartition(":")
    path = file.resolve(where) if where.endswith(".py") else None
    if path and not os.path.isfile(path):
        raise ValueError(f"{path} does not exist. Paths are relative to the job file.")
    module = module_named(path or where)
    if not callable(found := getattr(module, attribute, None)):
        raise ValueError(f"{where} has no function or class `{attribute}`. Check its name.")
    return found


def _check_call(
    name: str, function: Callable[..., Any], given: list[str], arguments: dict[str, Any]
) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*given, **arguments)
    except TypeError as error:
        call = ", ".join([*given, *(f"{key}=..." for key in arguments)])
        raise ValueError(f"{name} must accept the call ({call}): {error}.") from None


def _hooks(file: JobFile, place: int) -> Hooks:
    hooks = _find(file, file.keys.hooks[place])()
    if not isinstance(hooks, Hooks):
        raise file.refusal((f"hooks[{place}]", f"gives {hooks!r}. Subclass tf_ps.online.Hooks."))
    return hooks


def _optimizer(given: object) -> Any:
    kind, arguments = typed(given)
    try:
        optimizer = type(keras.optimizers.get(kind.lower()))
    except ValueError:
        raise ValueError(f"Keras has no optimiser {kind!r}. Use one such as adam or sgd.") from None
    return optimizer(**arguments)


def _table(name: str, settings: TableSettings) -> Table:
    """The job file's policy, also where it leaves a key out that the servers have a value for."""
    table = table_from_settings(name, settings, None)
    policy = ("optimizer", "wide_optimizer", "admission", "retention", "score", "tiering")
    change_policy(table, **{key: getattr(settings, key) for key in policy})
    return table


def _folders(file: JobFile, name: str) -> Folders:
    data, options = file.keys.data[name], file.keys.storage_options
    root = file.resolve(data.root)
    return Folders(root, template=data.template, marker=data.marker, storage_options=options)


def _sources(file: JobFile, output: Store, done: Donefiles, job: Job) -> dict[str, Source]:
    names = list(dict.fromkeys(map(file.source_of, file.keys.phases)))
    found = [_layout(file, name, output, done).to_json() for name in names] if job.is_chief else []
    layouts = from_chief(job, "online layouts", found)
    return {
        name: Source(
            **vars(_folders(file, name)),
            layout=Layout.from_json(layout),
            options={option: getattr(file.keys.data[name], option) for option in READ_OPTIONS},
            _detected_with=_fingerprint(file.keys.data[name].detection()),
        )
        for name, layout in zip(names, layouts, strict=True)
    }


def _fingerprint(options: dict[str, Any]) -> str:
    """Not the options themselves, since a command may hold a secret."""
    return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()


def _layout(file: JobFile, name: str, output: Store, done: Donefiles) -> Layout:
    """The checkpoint's, so that a restart reads as before, unless the job file asks for more."""
    keys, schedule, late = file.keys, file.keys.schedule.make(), file.keys.late.make()
    options, point, known = keys.data[name].detection(), Pass(schedule.start, 0), None
    if entries := done.entries("checkpoint"):
        point = entries[-1].at
        if stored := Artefact(output.within(entries[-1].folder)).fields["sources"].get(name):
            known = Layout.from_json(json.dumps(stored["layout"]))
            readers = [phase for phase in keys.phases if file.source_of(phase) == name]
            wanted = {slot for phase in readers for slot in phase.slots or keys.slots or ()}
            if stored["detected_with"] == _fingerprint(options) and wanted <= set(known.slots):
                return known
    if "data_feed" in options:
        options["data_feed"] = file.resolve(options["data_feed"])
    for at in schedule.after(point):
        awaited = Awaited({name: _folders(file, name)}, schedule, late, at)
        while (arrival := awaited.look()) is None:
            time.sleep(late.poll_seconds)
        if not arrival.files[name]:
            continue
        try:
            layout = detect(arrival.files[name], storage_options=keys.storage_options, **options)
        except NoExamples:
            continue
        logger.info("By %s, `%s` is read as:\n%s", at, name, layout.describe())
        return layout
    if known is None:
        raise ValueError(f"No pass of the schedule has any data under {_folders(file, name).root}.")
    return known


def _phase(
    file: JobFile,
    key: str,
    keys: PhaseKeys,
    source: Source,
    tables: dict[str, Table],
    shared: dict[str, Any],
) -> Phase:
    layout, network = source.layout, keys.network
    slots = keys.slots or file.keys.slots or layout.slots
    with _at(file, f"{key}.slots" if keys.slots else "slots"):
        _places(slots, layout.slots, "The data")
    features = SlotFeatures(
        layout.slots, slots, layout.dense + layout.floats, layout.sequences, name="features"
    )
    show = show_source(layout, source.options["negative_rate"])
    parts = networks.Parts(keys.name, tables, layout, features, shared, show)
    if network.function:
        model = _find(file, network.function)(parts, **network.arguments)
        if not isinstance(model, keras.Model):
            raise file.refusal((f"{key}.network.function", f"must return a model, not {model!r}."))
    else:
        with _at(file, f"{key}.network.tables"):
            _places(network.tables, layout.slots, "The data")
        with _at(file, f"{key}.network"):
            model = networks.declared(parts, tables[file.table_of(keys)], network)
    layers = private_api.all_layers(model)
    for layer in layers if features in layers else ():
        if isinstance(layer, SlotEmbedding):
            layer.slot_labels = features.labels
    if getattr(model, "optimizer", None) is None:
        with _at(file, f"{key}.optimizer"):
            model.compile(
                _optimizer(keys.optimizer),
                loss_for(tasks := tasks_of(layout)),
                weighted_metrics=[] if tasks else [ClickMetrics(["auc", "copc"])],
                steps_per_execution=STEPS_PER_CALL,
            )
    return Phase(
        keys.name,
        model,
        data=file.source_of(keys),
        batch_size=keys.batch_size,
        update_tables=keys.update_tables,
        publish=keys.publish,
        callbacks=list(_callbacks(file, key, keys, parts)),
        slot_layers=None if network.function or networks.takes_new_slots(model, network) else [],
    )


def _places(names: Any, known: Any, whose: str) -> list[int]:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{whose} has no slot {unknown[0]!r}. Its slots are: {listing(known)}.")
    return [known.index(name) for name in names]


def _callbacks(
    file: JobFile, key: str, keys: PhaseKeys, parts: networks.Parts
) -> Iterator[keras.callbacks.Callback]:
    features, tables = parts.features, parts.tables
    if keys.freeze.slots or keys.freeze.layers:
        with _at(file, f"{key}.freeze.slots"):
            places = _places(keys.freeze.slots, features.columns, "The phase")
        yield Freeze(slots=[features.labels[i] for i in places], layers=keys.freeze.layers)
    if rare := keys.rare_items:
        with _at(file, f"{key}.rare_items.slot"):
            (place,) = _places([rare.slot], parts.layout.slots, "The data")
        table = tables[rare.table or file.table_of(keys)]
        yield WeighRareItems(table, place, threshold=rare.threshold, ratio=rare.ratio)
    if keys.stop_on_nan:
        yield StopOnNaN(keys.stop_on_nan)
    if dump := keys.dump:
        options: dict[str, Any] = dict(dump) | {"folder": file.resolve(dump.folder)}
        yield Dump(**options, storage_options=file.keys.storage_options)
    if copy := keys.copy_tables:
        with _at(file, f"{key}.copy_tables.pairs"):
            pairs = [(tables[source], tables[destination]) for source, destination in copy.pairs]
            callback = CopyTables(pairs, copy.every, touched_only=copy.touched_only)
        yield callback
