"""Decides what to do to a process, or to the workers that it starts. Nothing here does I/O.

`run`, `pin()`, the pool and `--dry-run` all come through `decide`.
"""

from collections.abc import Mapping

from topomap.decision import variables
from topomap.decision.cautions import (
    binding_warnings,
    mask_warnings,
    rank_warnings,
    remote_warning,
    sharing_warnings,
)
from topomap.decision.conflicts import FRAMEWORKS, conflicts, openmp_variables
from topomap.decision.launchers import Rank
from topomap.decision.plan import network_for, plan_warnings
from topomap.decision.request import POLICIES, Binding, Decision, Observation, Request
from topomap.decision.share import Share, in_doubt, is_one_worker, left_alone, own_gpus, own_share
from topomap.decision.situation import Situation, situation
from topomap.decision.state import FOLLOW, Holder, State, read_state
from topomap.discovery.machine import Machine
from topomap.discovery.selectors import runtime_named, select, targets
from topomap.model.device import Device
from topomap.model.errors import Notices, ParseError, PlanError, SelectorError
from topomap.placement.mapping import Gpus, assign_gpus, chosen_devices, selectors_in
from topomap.placement.memory import with_memory_nodes
from topomap.placement.options import Options
from topomap.placement.planner import place

_PLACES = ("OMP_PLACES", "OMP_PROC_BIND")
_PER_PLACEMENT = ("OMP_NUM_THREADS", *_PLACES, *FRAMEWORKS)
_PER_GPU = ("TOPOMAP_NIC", "UCX_NET_DEVICES")


def is_disabled(env: Mapping[str, str]) -> bool:
    return env.get("TOPOMAP_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


def decide(machine: Machine, state: Observation, request: Request) -> Decision:
    """A wrong request raises. A problem in the environment is a warning."""
    memory = request.memory.strip().lower() if isinstance(request.memory, str) else request.memory
    if memory not in (None, *POLICIES):
        raise PlanError(
            f"the memory policy is one of {', '.join(POLICIES)}, not {request.memory!r}"
        )
    if request.options["pick"] is not None:
        raise PlanError("picked GPUs must be claimed: use `with topomap.claim(N):` around this")
    if memory is None and request.options["memory_nodes"] is not None:
        memory = "preferred"
    request, before, warnings = request._replace(memory=memory), read_state(state.env), Notices()
    if before.placement and _keeps(before, state, request):
        kept = Binding(before.placement, state.found, {}, not state.openmp_shrank, memory)
        bindings = [kept._replace(enclosing=before.holders, exported=before.exported)]
    else:
        where, shares = _shares(machine, state, request, before, warnings)
        if memory:
            placements = (share.placement for share in shares)
            chosen = with_memory_nodes(
                machine, placements, request.options["memory_nodes"], warnings
            )
            shares = [s._replace(placement=p) for s, p in zip(shares, chosen, strict=True)]
        workers = where.rank.size if where.rank else len(shares)
        context = machine, state, request, before, where, workers
        bindings = [_binding(*context, share, warnings) for share in shares]
        if network := network_for(machine, request.options):
            is_rank = where.rank is not None and where.rank.size != 1
            bindings = variables.with_nics(machine, network, bindings, is_rank, warnings)
    if request.before_start or bindings[0].holder:  # a data loader need not repeat them
        users = {k: v for k, v in state.env.items() if not before.is_ours(k, state.env)}
        if sets_places := "OMP_PLACES" in bindings[0].exported:
            users = {name: value for name, value in users.items() if name not in _PLACES}
        placed = [each.placement.cpus for each in bindings if each.binds]
        placed_by_us = request.follows or request.job
        whole_job = not (placed_by_us or is_one_worker(bindings[0].placement, request.options))
        warnings.extend(conflicts(users, placed, whole_job, sets_places))
    if is_disabled(state.env):
        return Decision(bindings, Notices())
    warnings.extend(binding_warnings(state, request, bindings))
    return Decision(
        [b if b.placement.memory_nodes else b._replace(memory=None) for b in bindings], warnings
    )


def _keeps(before: State, state: Observation, request: Request) -> bool:
    """Whether this is the same worker, or its helper, asking for nothing new."""
    holds = before.placement and before.placement.applied and before.placement.cpus == state.mask
    same = before.same_rank(state.env) and before.same_gpus(state.env)
    return bool(holds) and same and request._replace(memory=None, before_start=False) == Request()


def _shares(
    machine: Machine, state: Observation, request: Request, before: State, warnings: Notices
) -> tuple[Situation, list[Share]]:
    options = request.options
    named = options | {"devices": request.near or options["devices"]}
    doubt, unreadable = _doubt(machine, named, request.isolate), None
    devices, lost = _resolve(machine, named, doubt, bool(request.near))
    near = tuple(devices) if request.near else ()
    named = named | {"devices": devices} if devices else named
    try:
        where = _situation(machine, state, request, before, devices)
    except ParseError as error:
        where, unreadable = Situation(state.found), str(error)
    if doubt and lost:
        warnings.add("numbering-uncertain", doubt)
        count = request.size or len(devices) + lost
        ranks = [Rank(n, count) for n in range(count)] if request.starts_workers else [where.rank]
        return where, [left_alone(machine, state.mask, rank, doubt) for rank in ranks]

    # A wrong request is an error, whatever else is amiss.
    shares = _plan(machine, request, near, where)
    # With a memory policy, a node is named for its memory, whether or not it has CPUs.
    expected = "node-without-cpus" if request.memory else None
    warnings.extend(w for w in plan_warnings(machine, named) if w.code != expected)
    if unreadable:
        warnings.add("launcher-unreadable", f"nothing is pinned: {unreadable}")
        return where, [left_alone(machine, state.mask, None, unreadable)]
    if not request.starts_workers:
        warnings.extend(mask_warnings(machine, state, where, shares[0].placement))
        if not near and not request.follows and FOLLOW not in state.env:
            warnings.extend(rank_warnings(state, where))
        if not near:
            warnings.extend(sharing_warnings(machine, options, where))
    if doubt:
        return where, [in_doubt(machine, share.placement, state.mask, doubt) for share in shares]
    if not where.bound and any(share.placement.fit == "remote" for share in shares):
        # A worker that would be local but for these options is remote on request.
        plain = options | {"cores_per_worker": None, "reserve": None, "p_cores": False}
        pairs = zip(
            shares, _plan(machine, request._replace(options=plain), near, where), strict=True
        )
        if far := [a.placement for a, b in pairs if a.placement.fit == b.placement.fit == "remote"]:
            warnings.add(*remote_warning(far, where.allowed))
    return where, shares


def _situation(
    machine: Machine, state: Observation, request: Request, before: State, named: list[Device]
) -> Situation:
    if request.job:
        from topomap.decision.following import situation_in

        return situation_in(machine, state, request.job)
    where = situation(machine, state, request, before.holders, named or None)
    if request.picked:
        return where._replace(rank=None, bound=False, within=request.picked)
    # Which GPU a rank will use is left for it to say, unless the launcher has settled that.
    me, options = where.rank, request.options
    if (
        request.follows
        and me
        and me.size != 1
        and not where.bound
        and not own_gpus(machine, options, where, me)
    ):
        return where._replace(rank=None)
    return where


def _doubt(machine: Machine, options: Options, isolate: bool) -> str | None:
    """Why the GPUs are uncertain, if they are chosen by a runtime's numbers and those are."""
    if options["devices"] is not None:
        runtimes = set(map(runtime_named, selectors_in(options["devices"]))) - {""}
        vendors = (
            [v for v in machine.inventory.vendors if v.runtime in runtimes] if runtimes else []
        )
        return next((v.numbering.doubt for v in vendors if v.numbering.doubt), None)
    if not (vendor := machine.catalog.vendor):
        return None
    # The order does not matter to workers that each get their GPU by its UUID.
    numbering = vendor.numbering
    by_uuid = isolate and numbering.only_order_in_doubt and numbering.visible
    return None if by_uuid and vendor.isolate(by_uuid) else numbering.doubt


def _resolve(
    machine: Machine, options: Options, doubt: str | None, is_near: bool
) -> tuple[list[Device], int]:
    """The devices that are named, and how many of an uncertain runtime's numbers name nothing."""
    devices: list[Device] = []
    lost, find = 0, targets if is_near else select
    selectors = selectors_in(options["devices"] or ())
    if is_near and not selectors:
        raise SelectorError(f"no device {options['devices']!r}: the list is empty")
    for selector in selectors:
        try:
            devices += [selector] if isinstance(selector, Device) else find(machine, selector)
        except SelectorError:
            if not (doubt and runtime_named(selector)):
                raise
            lost += 1
    return devices, lost


def _plan(machine: Machine, request: Request, near: Gpus, where: Situation) -> list[Share]:
    options = request.options
    if request.job:
        from topomap.decision.following import share_in

        job = request.job._replace(options=options)
        return [Share(share_in(machine, job, near, where), single=False)]
    if where.share:
        options = options | {"isolated": True}  # any that it has, it asked for
    # A share's GPUs are divided among its ranks, unless each has been shown only its own.
    visible = [gpu for gpu in where.within if gpu.visible]
    if (
        visible
        and options["devices"] is None
        and not set(machine.catalog.visible) < set(where.within)
    ):
        options = options | {"devices": visible}
    if request.starts_workers:
        options = options | {"devices": near or options["devices"]}
        assigned = assign_gpus(machine, request.size, options)
        return list(
            map(Share, place(machine, assigned, options, where.allowed, among=where.within))
        )
    near = tuple(sorted(dict.fromkeys(near), key=lambda device: device.kind != "gpu"))
    if len(near) > 1 and all(device.kind == "region" for device in near):
        near = tuple(targets(machine, ",".join(device.name for device in near)))
    if request.follows and not near:
        options = options | {"gpus_per_worker": "auto"}
        if where.rank and where.bound:  # it may select any of them
            near = tuple(chosen_devices(machine, options))
    return [own_share(machine, near, options, where, request.isolate)]


def _binding(
    machine: Machine,
    state: Observation,
    request: Request,
    before: State,
    where: Situation,
    workers: int | None,
    share: Share,
    warnings: Notices,
) -> Binding:
    """`workers` is how many there are on this machine, if that is known."""
    placement, env = share.placement, state.env
    is_share = workers != 1 or request.options["slice"]
    if where.share and machine.cpu_quota:  # the share's part of the quota is what is divided
        placement = placement._replace(
            threads=min(placement.threads, where.share.threads // (workers or 1) or 1)
        )
    changes: variables.Changes = {}
    if request.isolate:
        placement, changes = variables.isolate(
            machine, share._replace(placement=placement), warnings
        )
    changes |= variables.device_variables(env, share.announced or placement)

    ours = {name: env[name] for name in before.exported if before.is_ours(name, env)}
    unbound = Binding(
        placement, state.found, changes, False, request.memory, None, before.holders, ours
    )
    if is_disabled(env):
        reason = "not pinned: TOPOMAP_DISABLE is set"
        return unbound._replace(placement=placement._replace(reason=reason), memory=None)
    if not share.binds:
        return unbound
    is_plain = request._replace(before_start=False) == Request()
    says_where = (
        request.near or request.options["devices"] or (request.before_start and not is_plain)
    )
    if FOLLOW in env and says_where and not (request.job or request.follows):
        changes[FOLLOW] = None  # what is asked for in so many words stays
    wanted = (
        {"OMP_NUM_THREADS": str(placement.threads)} if share.single and not request.follows else {}
    )
    # Around a whole job with several GPUs, it is the framework that places the workers.
    if is_share or share.single or where.share or request.follows or len(placement.devices) == 1:
        wanted |= {name: "0" for name, acts_when_unset in FRAMEWORKS.items() if acts_when_unset}
    # The user's values stay. Ours are replaced, or go if they no longer apply.
    exported = {
        k: v
        for k, v in wanted.items()
        if k in ours or ((request.before_start or request.follows) and not env.get(k))
    }
    # Threads that are bound to cores which other ranks use too would all start on the same one.
    is_crowded = placement.shared and workers != 1 and bool(where.rank or request.starts_workers)
    if request.options["omp"] and is_crowded:
        message = "--omp binds no threads, since ranks share cores; use --slice, or fewer ranks"
        warnings.add("omp-unset", message)
    elif request.options["omp"] or ("OMP_PLACES" in ours and share.single and not is_crowded):
        exported |= {
            name: value
            for name, value in openmp_variables(machine, placement).items()
            if name in (*_PLACES, *ours) or not env.get(name)
        }
    moved = before.placement and not set(placement.pci) <= set(before.placement.pci)
    stale = (*_PER_PLACEMENT, *(_PER_GPU if moved else ()))
    changes |= {name: None for name in ours if name in stale} | exported
    exported |= {name: value for name, value in ours.items() if name not in stale}
    pinned_by = None if request.before_start else state.pid
    rank = (where.rank.rank, where.rank.size) if where.rank else None
    rank = (placement.rank, workers) if request.starts_workers else rank
    held = placement.cpus, placement.devices, placement.threads
    holder = Holder(*held, is_share, pinned_by, rank, request.rank is not None)
    return Binding(
        placement, state.found, changes, True, request.memory, holder, where.enclosing, exported
    )
