"""Which part a process plays in its job, as each kind of launcher tells it."""

import logging
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tf_ps.config.checks import integer
from tf_ps.distribute import slurm
from tf_ps.rpc.listening import reserve_port
from tf_ps.storage.json_text import parse_json

logger = logging.getLogger("tf_ps")

Environment = Mapping[str, str]

_OWN = ("TF_PS_ROLE", "TF_PS_INDEX", "TF_PS_WORKERS")
_PADDLE = ("TRAINING_ROLE", "PADDLE_PSERVERS_IP_PORT_LIST", "PADDLE_TRAINERS_NUM")
_MPI = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))
_SLURM_STEP = (
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE"),
    *("SLURM_NODEID", "SLURM_LOCALID"),
)


@dataclass(frozen=True)
class Role:
    """`kind` is "server", "worker", "heter", "evaluator", or "tensorflow" for the `worker` and `ps`
    tasks of a ParameterServerStrategy."""

    kind: str
    index: int
    workers: int
    servers: tuple[str, ...]
    heter_workers: int = 0
    run: str = ""  # from a launcher, which never uses one twice

    def __post_init__(self) -> None:
        integer("workers", self.workers, 1, 4096)
        integer("heter_workers", self.heter_workers, 0, 4096)
        if not self.servers:
            raise ValueError("A job needs at least one table server, and none is named.")
        counts = {"server": len(self.servers), "worker": self.workers, "heter": self.heter_workers}
        if not 0 <= self.index < counts.get(self.kind, 2**31):
            raise ValueError(
                f"This process is {self.kind} {self.index}, but the job has "
                f"{counts.get(self.kind)} of them, numbered from 0."
            )


def addresses(listed: str | Sequence[str]) -> tuple[str, ...]:
    each = listed.split(",") if isinstance(listed, str) else listed
    return tuple(address.strip() for address in each if address.strip())


def explicit(
    kind: str,
    index: int | None,
    workers: int | None,
    servers: str | Sequence[str] | None,
    heter_workers: int,
    run: str = "",
) -> Role:
    if kind not in ("server", "chief", "worker", "heter"):
        raise ValueError(f'The role must be "server", "chief", "worker" or "heter", not {kind!r}.')
    if kind == "chief":
        if index:
            raise ValueError(f"The chief is worker 0, but the index is {index}.")
        kind, index = "worker", 0
    workers = 1 if kind == "server" and workers is None else workers
    if index is None or workers is None or servers is None:
        given = {"index": index, "workers": workers, "servers": servers}
        missing = " and ".join(f"`{name}`" for name, value in given.items() if value is None)
        raise ValueError(f"The role is {kind!r}, so {missing} must be given too.")
    return Role(kind, index, workers, addresses(servers), heter_workers, run)


def from_environment(environment: Environment) -> Role | None:
    """None if this process is a job by itself."""
    given = {name: value.strip() for name, value in environment.items() if value.strip()}
    for read in (_from_launcher, _from_tf_config, _from_paddle):
        if role := read(given):
            return role
    names = next((pair for pair in _MPI if _is_set(given, pair, pair)), None)
    # mpirun may itself use srun, and `srun --mpi=pmi2` sets MPI's variables for any program.
    if names and given.get("PMI_JOBID") != _slurm_step(given):
        return _from_mpi(given, *(_number(given, name) for name in names))
    return _from_slurm(given)


def to_environment(role: Role) -> dict[str, str]:
    return {
        "TF_PS_ROLE": role.kind,
        "TF_PS_INDEX": str(role.index),
        "TF_PS_WORKERS": str(role.workers),
        "TF_PS_HETER_WORKERS": str(role.heter_workers),
        "TF_PS_SERVERS": ",".join(role.servers),
        "TF_PS_RUN": role.run,
    }


def _is_set(given: Environment, signs: Sequence[str], needed: Sequence[str]) -> bool:
    found = [name for name in signs if name in given]
    if found and (missing := [name for name in needed if name not in given]):
        raise ValueError(
            f"{found[0]} is set, but {', '.join(missing)} is not, so this process cannot tell its "
            "place in the job. Set them all, or none to run alone."
        )
    return bool(found)


def _number(given: Environment, name: str) -> int:
    text = given.get(name, "0")
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{name} must be a whole number, but is {text!r}.")
    return int(text)


def _from_launcher(given: Environment) -> Role | None:
    if not _is_set(given, (*_OWN, "TF_PS_HETER_WORKERS"), (*_OWN, "TF_PS_SERVERS")):
        return None
    index, workers = _number(given, "TF_PS_INDEX"), _number(given, "TF_PS_WORKERS")
    heter, run = _number(given, "TF_PS_HETER_WORKERS"), given.get("TF_PS_RUN", "")
    return explicit(given["TF_PS_ROLE"], index, workers, given["TF_PS_SERVERS"], heter, run)


def _from_tf_config(given: Environment) -> Role | None:
    try:
        if not (config := parse_json(given.get("TF_CONFIG", "{}"))):
            return None
        tasks = {name: addresses(listed) for name, listed in config["cluster"].items()}
        kind, index = config["task"]["type"], int(config["task"]["index"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            'TF_CONFIG must be like {"cluster": {"worker": [...], "ps": [...]}, "task": {"type": '
            f'"worker", "index": 0}}}}, but reading it gave {error!r}.'
        ) from None
    outside = addresses(given.get("TF_PS_SERVERS", ""))
    servers = outside or tasks.get("ps", ())
    if (
        not servers
        and index == 0
        and len(tasks.get(kind, ())) == sum(map(len, tasks.values())) == 1
    ):
        return None
    if not servers:
        raise ValueError(
            'TF_CONFIG names no table servers. Add "ps" tasks to it, or set TF_PS_SERVERS.'
        )
    chiefs = len(tasks.get("chief", ()) + tasks.get("master", ()))
    workers, heter = chiefs + len(tasks.get("worker", ())), len(tasks.get("heter", ()))
    if kind == "evaluator":
        return Role(kind, index, workers, servers)
    known = kind in ("chief", "master", "worker", "ps", "heter")
    if not known or not 0 <= index < len(tasks.get(kind, ())):
        raise ValueError(
            f"TF_CONFIG's task, {kind} {index}, must be one of the chief, worker, ps or heter "
            "tasks of its cluster."
        )
    if outside and "ps" in tasks:  # then those hold TensorFlow's variables
        if not chiefs:
            raise ValueError(
                'With both TF_PS_SERVERS and "ps" tasks, the job is a ParameterServerStrategy, '
                'which needs a "chief" in TF_CONFIG.'
            )
        return Role("worker" if kind in ("chief", "master") else "tensorflow", index, 1, servers)
    if kind in ("ps", "heter"):
        return Role("server" if kind == "ps" else kind, index, workers, servers, heter)
    return Role("worker", index + (chiefs if kind == "worker" else 0), workers, servers, heter)


def _from_paddle(given: Environment) -> Role | None:
    if not _is_set(given, (*_PADDLE, "PADDLE_TRAINER_ID"), _PADDLE):
        return None
    kind, servers = given["TRAINING_ROLE"], addresses(given["PADDLE_PSERVERS_IP_PORT_LIST"])
    heter = addresses(given.get("PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST", ""))
    rest = _number(given, "PADDLE_TRAINERS_NUM"), servers, len(heter)

    def place_among(listed: tuple[str, ...]) -> int:
        _is_set(given, ["TRAINING_ROLE"], ["POD_IP", "PADDLE_PORT"])
        if (own := f"{given['POD_IP']}:{given['PADDLE_PORT']}") not in listed:
            raise ValueError(f"POD_IP:PADDLE_PORT is {own}, which is no {kind} of {list(listed)}.")
        return listed.index(own)

    if kind == "TRAINER":
        _is_set(given, ["TRAINING_ROLE"], ["PADDLE_TRAINER_ID"])
        return Role("worker", _number(given, "PADDLE_TRAINER_ID"), *rest)
    if kind == "PSERVER" and "PADDLE_PSERVER_ID" in given:
        return Role("server", _number(given, "PADDLE_PSERVER_ID"), *rest)
    if kind == "PSERVER":
        return Role("server", place_among(servers), *rest)
    if kind == "HETER_TRAINER":
        return Role("heter", place_among(heter), *rest)
    raise ValueError(f"TRAINING_ROLE must be TRAINER, PSERVER or HETER_TRAINER, but is {kind!r}.")


def _from_mpi(given: Environment, rank: int, size: int) -> Role | None:
    if "TF_PS_SERVERS" in given:
        return Role("worker", rank, size, addresses(given["TF_PS_SERVERS"]))
    if size == 1:
        return None
    _require_pairs("MPI", size)
    return _paired(rank, _ask_mpi(size))


def _from_slurm(given: Environment) -> Role | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process and no step.
    if "SLURM_PROCID" not in given:
        return None
    if rank := _number(given, "SLURM_PROCID"):
        _is_set(given, ["SLURM_PROCID"], ["SLURM_STEP_NUM_TASKS"])
    if (size := _number(given, "SLURM_STEP_NUM_TASKS")) <= 1:
        return None
    # Only the first task's shell has the terminal, so the other tasks do not run this command.
    is_typed = os.isatty(0) and given.get("SLURM_TASK_PID") != str(os.getpid())
    if "SLURM_PTY_PORT" in given and rank == 0 and is_typed:
        logger.warning(
            "In a shell of `srun --pty` this process runs alone, not as one of %d.", size
        )
        return None
    if "TF_PS_SERVERS" in given:
        return Role("worker", rank, size, addresses(given["TF_PS_SERVERS"]))
    _require_pairs("srun", integer("SLURM_STEP_NUM_TASKS", size, 2, slurm.MOST_TASKS))
    _is_set(given, ["SLURM_PROCID"], _SLURM_STEP)
    counts = slurm.tasks_per_node(given["SLURM_STEP_TASKS_PER_NODE"])
    nodes = slurm.hosts(given["SLURM_STEP_NODELIST"])
    if len(nodes) != len(counts) or sum(counts) != size:
        raise ValueError(
            f"SLURM_STEP_TASKS_PER_NODE counts {sum(counts)} tasks on {len(counts)} nodes, but "
            f"the step has {size} on {len(nodes)}."
        )
    # Not the rank: which node that is on depends on --distribution.
    place = sum(counts[: _number(given, "SLURM_NODEID")]) + _number(given, "SLURM_LOCALID")
    reached_at = nodes if len(nodes) > 1 else ["127.0.0.1"]
    return _paired(place, slurm.addresses(reached_at, counts, _slurm_step(given)))


def _slurm_step(given: Environment) -> str:
    return f"{given.get('SLURM_JOB_ID')}.{given.get('SLURM_STEP_ID')}"


def _require_pairs(launcher: str, size: int) -> None:
    if size % 2:
        raise ValueError(
            f"Under {launcher}, even ranks serve and odd ranks train, so {size} ranks will not do. "
            "Start an even number, or set TF_PS_SERVERS to have all of them train."
        )


def _paired(rank: int, everyone: tuple[str, ...]) -> Role:
    return Role("worker" if rank % 2 else "server", rank // 2, len(everyone) // 2, everyone[::2])


def _ask_mpi(size: int) -> tuple[str, ...]:
    """A reserved address on each rank."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            f"MPI's ranks need mpi4py to find their servers ({error}): pip install 'tf-ps[mpi]'."
        ) from None
    held = reserve_port("0.0.0.0")
    ranks = MPI.COMM_WORLD.allgather((socket.gethostname(), held.getsockname()[1]))
    os.set_inheritable(held.detach(), True)  # for the server that replaces this process
    if len(ranks) != size:
        raise ValueError(
            f"mpi4py sees {len(ranks)} ranks, not {size}: it was built for another MPI than the "
            "one that started this job."
        )
    MPI.Finalize()  # a server replaces its process, so it could not do this later
    one_machine = len({host for host, _ in ranks}) == 1
    return tuple(f"{'127.0.0.1' if one_machine else host}:{port}" for host, port in ranks)
