"""Gives a partition a new primary, after a failure or by plan. Any in-sync server may do it."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tf_ps.errors import PostponedError, TableError
from tf_ps.placement import cluster_map
from tf_ps.protos import replication_pb2 as rb
from tf_ps.server.replicas.context import Context

logger = logging.getLogger("tf_ps")


class Election:
    def __init__(self, context: Context, announce_here: Callable[[rb.Group], rb.Copy]) -> None:
        self._context, self._view, self._announce_here = context, context.view, announce_here

    def open(self, group: rb.Group) -> rb.Group | None:
        """From then on the old primary can change no member, and so needs every one of them."""
        opened = rb.Group()
        opened.CopyFrom(group)
        opened.term, opened.is_electing = group.term + 1, True
        return self._view.swap(opened)

    def finish(
        self, group: rb.Group, given_up: str, waits_for_recovery: bool, waits_for_all: bool
    ) -> None:
        """Unless it must wait for a server. The one that is `given_up` is not even asked."""
        answers, recovering = self._fence(group, given_up)
        have_all_answered = len(answers) == len(group.in_sync)
        if (waits_for_all and not have_all_answered) or (waits_for_recovery and recovering):
            return
        holders = {n: copy for n, copy in answers.items() if copy.id == group.in_sync[n].id}
        sound = {name: copy for name, copy in holders.items() if not copy.may_lack_tail}
        if not sound and not have_all_answered:
            return
        if not holders:
            return self._declare_lost(group)
        winner = (
            self._best(group, sound) if sound else max(holders, key=lambda n: holders[n].position)
        )
        if group.primary not in holders:
            time.sleep(min(copy.lease_left for copy in (sound or holders).values()))
        # One that is ahead has only changes that nobody was told of, but cannot undo them.
        position = holders[winner].position
        staying = {n: c for n, c in sound.items() if c.position <= position} or {
            winner: holders[winner]
        }
        elected = rb.Group(
            partition=group.partition, term=group.term, primary=winner, revision=group.revision
        )
        for name, copy in staying.items():
            elected.in_sync[name].CopyFrom(
                rb.Copy(id=copy.id, instance=copy.instance, position=copy.position)
            )
        if stored := self._view.swap(elected):
            if winner != self._view.name:
                with suppress(TableError):  # it also reads etcd itself
                    self._context.peers.announce(winner, stored)
            self._report(group, winner, is_planned=group.primary in holders)

    def _fence(self, group: rb.Group, given_up: str) -> tuple[dict[str, rb.Copy], set[str]]:
        # First here: a primary that hands over lets its backups catch up before they stop.
        answers, recovering = {self._view.name: self._announce_here(group)}, set()

        def ask(name: str) -> None:
            try:
                answers[name] = self._context.peers.announce(name, group)
            except PostponedError:
                recovering.add(name)
            except TableError:
                pass

        with ThreadPoolExecutor(len(group.in_sync)) as pool:
            list(pool.map(ask, set(group.in_sync) - {self._view.name, given_up}))
        return answers, recovering

    def _best(self, group: rb.Group, copies: dict[str, rb.Copy]) -> str:
        planned = self._view.planned(group.partition)
        ranks = {name: -rank for rank, name in enumerate(planned)}

        def merit(name: str) -> tuple[bool, int, int]:
            return self._view.is_alive(name), copies[name].position, ranks.get(name, -len(planned))

        return max(copies, key=merit)

    def _declare_lost(self, group: rb.Group) -> None:
        """The members stay, so that one which comes back with its disk ends this."""
        lost = rb.Group()
        lost.CopyFrom(group)
        lost.is_lost = True
        if not group.is_lost and self._view.swap(lost):
            fields = {"event": "lost", "partition": group.partition}
            logger.error("%s", cluster_map.loss_in(self._view.map, group.partition), extra=fields)

    def _report(self, group: rb.Group, winner: str, is_planned: bool) -> None:
        if winner == group.primary:
            return
        event = "handover" if is_planned else "failover"
        self._context.counts[event] += 1
        logger.log(
            logging.INFO if is_planned else logging.WARNING,
            "%s takes over partition %d from %s.",
            *(winner, group.partition, group.primary),
            extra={"event": event, "partition": group.partition, "server": winner},
        )
