"""The options of a placement. Each is defined once, in the table below.

An option's entry has its keyword and type, its flag, a parser for its value, and its traits. The
command-line flags, the keywords of `plan` and `pin`, and TOPOMAP_OPTIONS all come from that entry.
Code that treats a group of options alike asks for a trait, and lists no names.
"""

import enum
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast, get_args

from topomap.model.arguments import NumbersOrSelectors, Selector, plain
from topomap.model.errors import PlanError
from topomap.placement.option_values import Count, Numbers, Text, Value, Words

Policy = Literal["preferred", "bind", "interleave"]
WORKER_LIMIT = 65536


class Trait(enum.Enum):
    PER_WORKER = "It shapes one worker. A launcher, or a followed job, leaves it to its workers."
    JOB_AND_WORKER = "It applies both to a followed job and to each of its workers."
    ASKS_FOR_BINDING = "With it, a process is bound even where there is no GPU."
    ASKS_FOR_OWN_CORES = "With it, a rank gets cores of its own, and not shared ones."
    MAY_GIVE_FAR_CORES = "A worker that is remote only because of it gets no warning."
    NO_SITE_DEFAULT = "It would break a program that does not expect it, so a site cannot set it."
    NO_DEFAULT_FOR_THREADS = "A site's value is meant for whole workers, and not for one thread."
    NEEDS_A_PROCESS = "It is about the mask that a process was given, so `plan` does not take it."


class Option(NamedTuple):
    flag: str
    help: str
    value: Value | None = None  # With none, the flag is a switch that inverts the default.
    default: object = None
    traits: tuple[Trait, ...] = ()
    section: str = "cores"  # its heading in --help
    rival: str | None = None  # Giving this option overrides a site's default for that one too.
    turns_off: str | None = None  # Turning this option off overrides a site's default for that one.


GPU_SECTION = "workers and their GPUs"
_OTHER_SECTION = "memory, OpenMP and NICs"


class Options(TypedDict, total=False):
    devices: Annotated[
        Selector | Sequence[Selector] | None,
        Option(
            flag="--devices",
            help="the GPUs to use, such as cuda:0,cuda:1 (default: all that are visible)",
            value=Text("SELECTOR,..."),
            traits=(Trait.NO_SITE_DEFAULT,),
            section=GPU_SECTION,
        ),
    ]
    pick: Annotated[
        int | None,
        Option(
            flag="--pick",
            help="choose the N free GPUs that are best linked; `run` keeps other --pick jobs off "
            "them",
            value=Count(),
            traits=(Trait.NO_SITE_DEFAULT,),
            section=GPU_SECTION,
        ),
    ]
    map: Annotated[
        Literal["cyclic", "block", "closest"],
        Option(
            flag="--map",
            help="give GPUs to ranks in turn (cyclic, the default), to consecutive ranks "
            "(block), or by the cores that the launcher bound each rank to (closest)",
            value=Words("cyclic", "block", "closest"),
            default="cyclic",
            traits=(Trait.NO_SITE_DEFAULT,),
            section=GPU_SECTION,
        ),
    ]
    gpus_per_worker: Annotated[
        int | Literal["auto"],
        Option(
            flag="--gpus-per-worker",
            help="give each worker N GPUs (default 1); auto divides all the GPUs among the workers",
            value=Words("auto", or_count=True),
            default=1,
            traits=(Trait.PER_WORKER, Trait.NO_SITE_DEFAULT),
            section=GPU_SECTION,
        ),
    ]
    cores_per_worker: Annotated[
        int | None,
        Option(
            flag="--cores-per-worker",
            help="give each worker N cores (default: an even share)",
            value=Count(),
            traits=(
                Trait.PER_WORKER,
                Trait.ASKS_FOR_BINDING,
                Trait.ASKS_FOR_OWN_CORES,
                Trait.MAY_GIVE_FAR_CORES,
                Trait.NO_DEFAULT_FOR_THREADS,
            ),
        ),
    ]
    smt: Annotated[
        bool,
        Option(
            flag="--no-smt",
            help="use one thread of each core",
            default=True,
            traits=(Trait.PER_WORKER, Trait.ASKS_FOR_BINDING),
            rival="threads_per_core",
        ),
    ]
    threads_per_core: Annotated[
        int | None,
        Option(
            flag="--threads-per-core",
            help="use at most N threads of each core",
            value=Count(),
            traits=(Trait.PER_WORKER, Trait.ASKS_FOR_BINDING),
            rival="smt",
        ),
    ]
    widen: Annotated[
        Literal["package"] | None,
        Option(
            flag="--widen",
            help="also give out the cores of a GPU's package (socket) that are near no GPU",
            value=Words("package"),
            traits=(Trait.JOB_AND_WORKER,),
        ),
    ]
    reserve: Annotated[
        NumbersOrSelectors | None,
        Option(
            flag="--reserve",
            help="leave some CPUs unused: a list such as 0-3, or N cores of each l3, numa or "
            "package, as in 1/l3",
            value=Numbers("CPUS|N/LEVEL"),
            traits=(Trait.ASKS_FOR_BINDING, Trait.MAY_GIVE_FAR_CORES),
        ),
    ]
    p_cores: Annotated[
        bool,
        Option(
            flag="--p-cores",
            help="leave out a hybrid processor's E cores",
            default=False,
            traits=(Trait.ASKS_FOR_BINDING, Trait.MAY_GIVE_FAR_CORES),
        ),
    ]
    priority_cores: Annotated[
        bool,
        Option(
            flag="--priority-cores",
            help="use only the few cores that run faster, if any",
            default=False,
            traits=(Trait.ASKS_FOR_BINDING, Trait.MAY_GIVE_FAR_CORES),
        ),
    ]
    slice: Annotated[
        bool,
        Option(
            flag="--slice",
            help="take only this GPU's part of the cores near it, and leave the rest to jobs on "
            "the other GPUs",
            default=False,
            traits=(Trait.ASKS_FOR_OWN_CORES, Trait.JOB_AND_WORKER),
        ),
    ]
    isolated: Annotated[
        bool,
        Option(
            flag="--use-isolcpus",
            help="also use the CPUs that the kernel's isolcpus= sets aside",
            default=False,
            traits=(Trait.ASKS_FOR_BINDING,),
        ),
    ]
    rebind: Annotated[
        bool,
        Option(
            flag="--rebind",
            help="ignore the launcher's binding, and choose among all the CPUs that the job's "
            "cgroup allows",
            default=False,
            traits=(Trait.NEEDS_A_PROCESS,),
        ),
    ]
    memory_nodes: Annotated[
        NumbersOrSelectors | None,
        Option(
            flag="--memory-nodes",
            help="the NUMA nodes to take memory from, such as numa:8; fast means the fastest "
            "memory near each worker",
            value=Numbers("SELECTOR|fast"),
            traits=(Trait.PER_WORKER,),
            section=_OTHER_SECTION,
        ),
    ]
    memory: Annotated[
        Policy | None,
        Option(
            flag="--memory",
            help="set a NUMA memory policy (default: none, so memory comes from the node that a "
            "worker runs on)",
            value=Words(*get_args(Policy)),
            traits=(Trait.PER_WORKER,),
            section=_OTHER_SECTION,
            turns_off="memory_nodes",
        ),
    ]
    omp: Annotated[
        bool,
        Option(
            flag="--omp",
            help="give each OpenMP thread a core of its own",
            default=False,
            traits=(Trait.ASKS_FOR_BINDING, Trait.ASKS_FOR_OWN_CORES, Trait.NO_SITE_DEFAULT),
            section=_OTHER_SECTION,
        ),
    ]
    nic: Annotated[
        bool,
        Option(
            flag="--nic",
            help="choose one fabric and its nearest NICs, and tell NCCL, UCX and libfabric "
            "(not yet tried on a real fabric)",
            default=False,
            traits=(Trait.JOB_AND_WORKER, Trait.NO_DEFAULT_FOR_THREADS),
            section=_OTHER_SECTION,
            turns_off="nics",
        ),
    ]
    nics: Annotated[
        str | Sequence[str] | None,
        Option(
            flag="--nics",
            help="choose only among these NICs, as in 'mlx5_*' (^eth0 means all but eth0); "
            "in `run`, this implies --nic",
            value=Text("PATTERN,..."),
            traits=(Trait.JOB_AND_WORKER,),
            section=_OTHER_SECTION,
        ),
    ]


OPTIONS: dict[str, Option] = {
    keyword: annotation.__metadata__[0] for keyword, annotation in Options.__annotations__.items()
}
DEFAULTS = cast(Options, {keyword: option.default for keyword, option in OPTIONS.items()})


def having(trait: Trait) -> list[str]:
    """Return the keywords of the options that have a trait."""
    return [keyword for keyword, option in OPTIONS.items() if trait in option.traits]


def asks(options: Options, trait: Trait) -> bool:
    """Whether any option with this trait differs from its default."""
    values: Mapping[str, object] = options
    return any(values[keyword] != OPTIONS[keyword].default for keyword in having(trait))


def reset(options: Options, keywords: Collection[str]) -> Options:
    """Return the options with some of them back at their defaults."""
    return cast(Options, {**options, **{keyword: OPTIONS[keyword].default for keyword in keywords}})


def policy_of(options: Options) -> Policy | None:
    """Return the memory policy to set. Naming memory nodes implies one."""
    if options["memory"] is None and options["memory_nodes"] is not None:
        return "preferred"
    return options["memory"]


def with_defaults(given: Mapping[str, Any], caller: str, without: Collection[str] = ()) -> Options:
    """Return every option's value, given some keywords of the function `caller`.

    `without` are the options that this function does not take.
    """
    options: dict[str, object] = dict(DEFAULTS)
    for keyword, value in given.items():
        if keyword not in OPTIONS or keyword in without:
            raise TypeError(f"{caller}() got an unexpected keyword argument '{keyword}'")
        option = OPTIONS[keyword]
        # An iterator could be read only once.
        value = tuple(value) if isinstance(value, Iterator) else plain(value)
        if option.value is None:
            value = bool(value)
        elif value != option.default:
            value = option.value.from_keyword(value, keyword)
        options[keyword] = value
    return cast(Options, options)


def check_count(what: str, count: object) -> None:
    """Raise PlanError unless `count` is None, or a whole number within the limit."""
    if count is not None and not (isinstance(count, int) and 1 <= count <= WORKER_LIMIT):
        raise PlanError(f"{what} must be a whole number from 1 to {WORKER_LIMIT}, not {count!r}")
