"""Each pass's figures, as a line of JSON and for TensorBoard."""

import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_ps.releases.schedule import Pass
from tf_ps.releases.store import Store
from tf_ps.storage.json_text import parse_json

LOG = "metrics.jsonl"
_CHARTS = {
    "auc": "quality/auc",
    "log_loss": "quality/log_loss",
    "rmse": "quality/rmse",
    "copc": "calibration/copc",
    "bucket_error": "calibration/bucket_error",
    "actual_ctr": "calibration/actual_ctr",
    "predicted_ctr": "calibration/predicted_ctr",
    "rows": "size/rows",
    "allocated_bytes": "size/allocated_bytes",
    "examples": "speed/examples",
    "examples_per_s": "speed/examples_per_s",
}


class Report:
    def __init__(self, output: Store, resumed: Pass) -> None:
        """Forgets the passes after `resumed`, which will be trained again."""
        self._output, self._day = output, ""
        self._name = ""
        output.delete_drafts("", lambda name: name == LOG)
        output.delete_drafts("tensorboard", lambda name: name.endswith(".tf_ps"))
        lines = output.read(LOG).splitlines(keepends=True)
        kept = [line for line in lines if _is_until(line, resumed)]
        if kept != lines:
            output.write(LOG, b"".join(kept))

    def add(self, record: dict[str, Any], step: int) -> None:
        self._output.append(LOG, json.dumps(_plain(record)).encode() + b"\n")
        values = [tf.compat.v1.Summary.Value(tag=t, simple_value=v) for t, v in _charts(record)]
        events = [_event(step=step, summary=tf.compat.v1.Summary(value=values))]
        # A file a day, since a store rewrites what is appended to. TensorBoard reads them in the
        # order of their names, and lets a step replace itself and the later ones.
        if record["day"] != self._day:
            self._day, self._name = record["day"], f"events.out.tfevents.{time.time_ns()}.tf_ps"
            events.insert(0, _event(file_version="brain.Event:2"))
            self._output.write(f"tensorboard/{self._name}", _framed(events))
        else:
            self._output.append(f"tensorboard/{self._name}", _framed(events))


def _is_until(line: bytes, point: Pass) -> bool:
    try:
        record = parse_json(line)
        return line.endswith(b"\n") and (record["day"], record["pass"]) <= (
            point.day_name,
            point.number,
        )
    except (KeyError, TypeError, ValueError):  # cut short by a crash
        return False


def _plain(value: object) -> Any:
    """JSON has neither NaN nor NumPy's types."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _charts(record: dict[str, Any]) -> Iterator[tuple[str, float]]:
    tagged = {tag: record.get(name) for name, tag in _CHARTS.items()}
    tagged |= {f"seconds/{stage}": seconds for stage, seconds in record["seconds"].items()}
    tagged |= {
        f"size/rows_{name}": n for name, n in record["tables"].items() if len(record["tables"]) > 1
    }
    for label, scores in record.get("labels", {}).items():
        tagged |= {f"label_{label}/{key}": value for key, value in scores.items()}
    for name, phase in record["phases"].items():
        tagged |= {f"phase_{name}/{key}": phase["before"].get(key) for key in ("auc", "copc")}
        tagged |= {f"phase_{name}/training_{key}": n for key, n in phase["training"].items()}
    return ((tag, value) for tag, value in _plain(tagged).items() if isinstance(value, int | float))


def _event(**fields: Any) -> bytes:
    return tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString()


def _framed(events: list[bytes]) -> bytes:
    """TensorFlow's own summary writer can reach neither a store nor a disk without TensorBoard."""
    with tempfile.TemporaryDirectory(prefix="tf_ps-") as scratch:
        with tf.io.TFRecordWriter(path := os.path.join(scratch, "events")) as writer:
            for event in events:
                writer.write(event)
        with open(path, "rb") as file:
            return file.read()
