"""A server's figures about its partitions."""

import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tf_ps.server.replicas.context import Context
from tf_ps.server.replicas.replica import Replica

_COUNTS = (
    ("failovers", "failover", "Failed primaries that this server has replaced."),
    ("handovers", "handover", "Planned changes of primary that this server has made."),
    ("copied_rows", "copied_rows", "Rows of the copies that this server has begun to send."),
)


def metrics_of(context: Context, replicas: list[Replica]) -> Iterator[Metric]:
    view, pair = context.view, ["partition", "server"]
    for name, key, meaning in _COUNTS:
        yield CounterMetricFamily(f"tf_ps_{name}", meaning, context.counts[key])
    silence = time.monotonic() - view.last_heard
    yield GaugeMetricFamily("tf_ps_etcd_silence_seconds", "Since etcd last answered.", silence)
    here = sum(replica.copy is not None for replica in replicas)
    yield GaugeMetricFamily("tf_ps_partitions", "Of which this server has a copy.", here)
    copies = GaugeMetricFamily("tf_ps_copies", "In sync, with this primary.", labels=["partition"])
    changes = GaugeMetricFamily("tf_ps_lag_changes", "That a backup has yet to get.", labels=pair)
    seconds = GaugeMetricFamily("tf_ps_lag_seconds", "That a backup is behind.", labels=pair)
    progress = GaugeMetricFamily("tf_ps_copy_progress", "Of a new copy, from 0 to 1.", labels=pair)
    for replica in replicas:
        primary, copy, group = replica.primary, replica.copy, view.group(replica.partition)
        if not (primary and copy and group):
            continue
        partition, position = str(replica.partition), copy.journal.native.position
        copies.add_metric([partition], len(group.in_sync))
        for name, state in primary.backups.states().items():
            if state.acknowledged:
                behind = max(position - state.acknowledged, 0)
                changes.add_metric([partition, name], behind)
                seconds.add_metric([partition, name], state.silence if behind else 0)
        if copying := primary.copying:
            progress.add_metric([partition, copying.name], copying.progress)
    yield from (copies, changes, seconds, progress)
