"""A Ray cluster as the place of a job's processes. Each runs under an actor of its own."""

import contextlib
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from tf_ps.distribute.launcher.process_group import Line, ProcessGroup

_PLACEMENT_SECONDS = 600
_KILLED = 137


class _Runner:
    """The actor. When its node dies, Ray makes it anew elsewhere, without a process."""

    _group: ProcessGroup | None = None

    def host(self) -> str:
        import ray

        return ray.util.get_node_ip_address()

    def node(self) -> str:
        import ray

        return ray.get_runtime_context().get_node_id()

    def scratch(self) -> str:
        return tempfile.mkdtemp(prefix="tf_ps-")

    def remove(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def start(self, command: Sequence[str], environment: Mapping[str, str], folder: str) -> None:
        with contextlib.suppress(OSError):  # another machine may not have it
            os.chdir(folder)
        self._group = ProcessGroup(command, environment)

    def poll(self) -> tuple[list[Line], int | None]:
        return self._group.poll() if self._group else ([(2, b"Its Ray actor died.\n")], _KILLED)

    def end(self, kill: bool) -> None:
        if self._group:
            (self._group.kill if kill else self._group.terminate)()


class _Actor:
    """Both the place and its present process."""

    def __init__(self, ray: Any, handle: Any, one_machine: bool) -> None:
        self._ray, self._handle, self._one_machine = ray, handle, one_machine
        self._folders: list[str] = []

    def scratch(self) -> str:
        self._folders.append(self._call("scratch"))
        return self._folders[-1]

    def close(self) -> None:
        with contextlib.suppress(OSError):  # its node has gone, and the folder with it
            for folder in self._folders:
                self._call("remove", folder)
        self._ray.kill(self._handle)

    def _call(self, method: str, *arguments: Any) -> Any:
        errors = self._ray.exceptions
        try:
            answer = getattr(self._handle, method).remote(*arguments)
            return self._ray.get(answer, timeout=_PLACEMENT_SECONDS)
        except errors.GetTimeoutError:
            raise OSError(
                f"Ray found no room for a process within {_PLACEMENT_SECONDS} s. See `ray status`."
            ) from None
        except errors.RayError as error:
            raise OSError(f"On Ray: {getattr(error, 'cause', error)}") from None

    @property
    def host(self) -> str:
        return "127.0.0.1" if self._one_machine else self._call("host")

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], capture: bool
    ) -> "_Actor":
        self._call("start", list(command), dict(environment), os.getcwd())
        return self

    def poll(self) -> tuple[list[Line], int | None]:
        return self._call("poll")

    def terminate(self) -> None:
        self._call("end", False)

    def kill(self) -> None:
        self._call("end", True)


class RayMachines:
    def __init__(self, address: str, cpus: float) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise ValueError("Launching on Ray needs Ray: pip install 'tf-ps[ray]'.") from None
        self._ray: Any = ray
        self._cpus = cpus
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        hosts = {node["NodeManagerAddress"] for node in self._ray.nodes() if node["Alive"]}
        self._one_machine = hosts == {ray.util.get_node_ip_address()}
        self._actors: list[_Actor] = []

    def place(self, role: str, gpu_users: int = 0) -> _Actor:
        gpus = self._ray.cluster_resources().get("GPU", 0)
        sharers = math.ceil(gpu_users / gpus) if gpus else 0
        options = {
            "num_cpus": self._cpus,
            "num_gpus": 10_000 // sharers / 10_000 if sharers else 0,  # Ray counts ten-thousandths
            "max_restarts": -1,
            "max_task_retries": -1,
            "scheduling_strategy": "SPREAD",
        }
        actor = self._new_actor(options)
        if role == "server":  # it must come back where its address and its data directory are
            from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

            node = NodeAffinitySchedulingStrategy(actor._call("node"), soft=False)
            self._actors.pop().close()
            actor = self._new_actor({**options, "scheduling_strategy": node})
        return actor

    def divide_cores(self, count: int) -> dict[str, str]:
        """Ray decides which of them share a machine."""
        return {}

    def divide_gpus(self, count: int) -> list[dict[str, str]]:
        return [{}] * count  # Ray shows an actor its own GPU alone, as number 0

    def _new_actor(self, options: Mapping[str, Any]) -> _Actor:
        handle = self._ray.remote(_Runner).options(**options).remote()
        self._actors.append(_Actor(self._ray, handle, self._one_machine))
        return self._actors[-1]

    def close(self) -> None:
        for actor in self._actors:
            actor.close()
        if self._connected_here:
            self._ray.shutdown()
