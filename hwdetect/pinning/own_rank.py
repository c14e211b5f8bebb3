"""This process's placement: the plan's, bent by what its launcher has already done and by what it cannot see."""

from collections.abc import Sequence
from typing import NamedTuple

from hwdetect.detection import examine, examine_cpu
from hwdetect.errors import InputError, describe
from hwdetect.host import Host
from hwdetect.model import Cpu, Machine, Notice
from hwdetect.options import Options
from hwdetect.pinning.launchers import MAX_RANKS, Env, Rank, read_rank
from hwdetect.pinning.memory import MemoryPolicy
from hwdetect.pinning.planner import Placement, Planner, assign_devices, choose_devices, exported
from hwdetect.text import natural, parse_list

SHARE = "HWDETECT_SHARE"  # Which launcher's rank the exported facts were worked out for.


class Request(NamedTuple):
    rank: int | str | None = None  # Text comes from `--rank "$VARIABLE"`, so it can be as garbled as a variable.
    ranks: int | str | None = None
    cpus: str = "exclusive"
    memory: str = "auto"
    devices: Sequence[int | str] | None = None
    devices_per_rank: int | None = None
    threads: int | str | None = None


def pin(host: Host, options: Options, request: Request, dry_run: bool = False) -> tuple[Placement, Sequence[Notice]]:
    """Works out this process's placement and applies it. It never raises: a fault leaves the process unpinned."""
    options = options._replace(purpose="pinning")
    cpu = Cpu()
    try:
        if (host.env("HWDETECT_BIND") or "").strip().lower() in ("off", "0", "no", "false"):
            return _unpinned(examine_cpu(host, options)[0], "HWDETECT_BIND is off"), ()
        machine = examine(host, options)
        cpu = machine.cpu
        placement, warnings = place(machine, host.env, request)
        if dry_run:
            return placement, warnings
        from hwdetect.pinning import kernel

        placement, shortfalls = kernel.apply(placement, memory_asked=request.memory != "auto")
        return placement, (*warnings, *shortfalls)
    except Exception as error:
        return _unpinned(cpu, "after a fault"), [Notice("pinning-failed", f"cannot pin: {describe(error)}", "hwdetect")]


def _unpinned(cpu: Cpu, why: str) -> Placement:
    return Placement(None, (), cpu.allowed, MemoryPolicy(), cpu.budget, cpu.budget, None, {}, f"not pinned: {why}")


def place(machine: Machine, env: Env, request: Request) -> tuple[Placement, tuple[Notice, ...]]:
    launched = read_rank(env)
    me = _overridden(launched, request)
    warnings = [Notice("rank", me.problem, "launcher")] if me.problem else []
    planner = Planner(machine, request.cpus, request.memory, request.threads)
    try:
        pool = choose_devices(machine, request.devices)
    except InputError as error:
        warnings.append(Notice("device", f"{error}; the choice is ignored", "--device"))
        pool = choose_devices(machine)
    rank = me.rank or 0
    size = 1 if me.rank is None else me.size or max(rank + 1, 2)
    keep_mask = share = None
    assigned = assign_devices(pool, size, request.devices_per_rank)
    others = pool and sum((d.vendor, d.kind) == (pool[0].vendor, pool[0].kind) for d in machine.accelerators) > len(
        pool
    )
    if size > 1 and (me.owns_devices or (others and len(pool) <= (request.devices_per_rank or 1))):
        assigned, share = [pool] * size, "as its neighbours' devices cannot be seen"
    elif me.rank is not None and not me.size:
        share = "as the number of local ranks is unknown"
        keep_mask = None if pool else f"keeps every allowed CPU, {share}"
    given = given_share(machine.cpu, env, launched) if request.rank is None else None
    if given or is_bound(machine.cpu, me):
        keep_mask = "keeps the CPUs that " + ("hwdetect gave it before" if given else f"{me.launcher} gave it")
        # The other ranks' masks are elsewhere, so only the quota is still to be divided.
        quota = machine.cpu.quota and machine.cpu.quota / size
        alone = machine._replace(cpu=machine.cpu._replace(quota=given or quota))
        planner = Planner(alone, request.cpus, request.memory, request.threads)
        placement, problems = planner.place([assigned[rank]], keep_mask)[0], planner.warnings([0])
        problems = tuple(p._replace(message=p.message.removeprefix("rank 0: ")) for p in problems)
    else:
        placement, problems = planner.place(assigned, keep_mask, share)[rank], planner.warnings([rank])
    placement = exported(placement._replace(rank=me.rank), bool(request.threads))
    return placement._replace(env={**placement.env, SHARE: launched.signature}), (*warnings, *problems)


def given_share(cpu: Cpu, env: Env, launched: Rank) -> int | None:
    """The CPU budget that `run` or `bind` has already given this rank, if it still holds.

    It does not if a launcher has started ranks since, or has carried the variables to other CPUs.
    """
    try:
        if env(SHARE) == launched.signature and set(cpu.allowed) <= set(parse_list(env("HWDETECT_CPUS") or "")):
            return natural(env("HWDETECT_RANK_BUDGET") or "") or None
    except ValueError:
        pass
    return None


def _overridden(launched: Rank, request: Request) -> Rank:
    if request.rank is None and request.ranks is None:
        return launched
    try:
        rank = launched.rank if request.rank is None else natural(str(request.rank))
        size = launched.size if request.ranks is None else natural(str(request.ranks))
    except ValueError as error:
        return Rank(problem=f"the rank is ignored: {error}")
    if rank is None:
        return Rank(problem=None if size == 1 else "the number of ranks is given, but there is no rank")
    limit = MAX_RANKS if size is None else size
    if not rank < limit <= MAX_RANKS:
        return Rank(problem=f"there is no local rank {rank} among {limit}, so the rank is ignored")
    return Rank("--rank", rank, size) if request.rank is not None else launched._replace(size=size, problem=None)


def is_bound(cpu: Cpu, me: Rank) -> bool:
    """Whether the launcher has given this task CPUs of its own."""
    if not me.may_be_bound:
        return False
    if me.said_bound is not None:
        return me.said_bound and len(cpu.allowed) < len(cpu.online)
    return set(cpu.allowed) < set(cpu.cpuset or cpu.online).intersection(cpu.online)
