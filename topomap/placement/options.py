"""The planner's options. One table gives each keyword with its type, its default and its flag."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast

from topomap.model.arguments import NumbersOrSelectors, Selector, numbers_or_text, plain
from topomap.model.errors import PlanError

Policy = Literal["preferred", "bind", "interleave"]
WORKER_LIMIT = 65536
_MAP = "GPUs go to ranks in turn (the default), in blocks, or by the cores that the launcher gave"
_RESERVE = "leave these CPUs free, or N cores of each l3, numa or package"
_MEMORY_NODES = "the nodes for --memory, such as numa:8; fast is the best near each worker"
_NIC = (
    "choose one fabric and its nearest NICs, and tell NCCL, UCX and libfabric "
    "(not yet tried on a real fabric)"
)


class Option(NamedTuple):
    default: object  # a flag without a value gives the opposite
    flag: str  # with the name of any value; N is a count
    help: str
    words: tuple[str, ...] = ()  # the words that it takes


class Options(TypedDict, total=False):
    devices: Annotated[
        Selector | Sequence[Selector] | None,
        Option(None, "--devices SELECTOR,...", "default: the visible GPUs"),
    ]
    pick: Annotated[
        int | None, Option(None, "--pick N", "use the N best-linked free GPUs; `run` claims them")
    ]
    map: Annotated[
        Literal["cyclic", "block", "closest"],
        Option("cyclic", "--map cyclic|block|closest", _MAP, ("cyclic", "block", "closest")),
    ]
    gpus_per_worker: Annotated[
        int | Literal["auto"],
        Option(1, "--gpus-per-worker N|auto", "default 1; auto divides them all", ("auto",)),
    ]
    cores_per_worker: Annotated[
        int | None, Option(None, "--cores-per-worker N", "default: an even share")
    ]
    smt: Annotated[bool, Option(True, "--no-smt", "use one thread of each core")]
    threads_per_core: Annotated[
        int | None, Option(None, "--threads-per-core N", "use at most N threads of each core")
    ]
    widen: Annotated[
        Literal["package"] | None,
        Option(None, "--widen package", "also divide each package's idle cores", ("package",)),
    ]
    reserve: Annotated[
        NumbersOrSelectors | None,
        Option(None, "--reserve CPUS|N/LEVEL", _RESERVE),
    ]
    p_cores: Annotated[bool, Option(False, "--p-cores", "leave out a hybrid processor's E cores")]
    priority_cores: Annotated[
        bool, Option(False, "--priority-cores", "use only the few cores that run faster, if any")
    ]
    slice: Annotated[
        bool, Option(False, "--slice", "take only the share that a GPU has if all are in use")
    ]
    isolated: Annotated[bool, Option(False, "--use-isolcpus", "use isolated CPUs too")]
    memory_nodes: Annotated[
        NumbersOrSelectors | None,
        Option(None, "--memory-nodes SELECTOR|fast", _MEMORY_NODES),
    ]
    omp: Annotated[bool, Option(False, "--omp", "give each OpenMP thread a core of its own")]
    nic: Annotated[bool, Option(False, "--nic", _NIC)]
    nics: Annotated[
        str | Sequence[str] | None,
        Option(None, "--nics PATTERN,...", "choose among these (^: others); `run` exports them"),
    ]


# In --help, each of these options starts a section.
SECTIONS = {"cores_per_worker": "cores", "memory_nodes": "memory, OpenMP and NICs"}
OPTIONS: dict[str, Option] = {
    k: kind.__metadata__[0] for k, kind in Options.__annotations__.items()
}
DEFAULTS = cast(Options, {keyword: option.default for keyword, option in OPTIONS.items()})


def with_defaults(given: Mapping[str, Any], caller: str) -> Options:
    for keyword in given.keys() - OPTIONS:
        raise TypeError(f"{caller}() got an unexpected keyword argument '{keyword}'")
    # An iterator could be read only once.
    lists = {name: tuple(value) for name, value in given.items() if isinstance(value, Iterator)}
    options = {**DEFAULTS, **{name: plain(value) for name, value in given.items()}, **lists}
    options |= {name: numbers_or_text(options[name]) for name in ("reserve", "memory_nodes")}
    for keyword, option in OPTIONS.items():
        value, takes_count = options[keyword], option.flag.endswith("N|auto")
        if (
            option.words
            and value != option.default
            and not (takes_count and isinstance(value, int))
        ):
            options[keyword] = str(value).strip().lower()
            if options[keyword] not in option.words:
                words = ["a number"] * takes_count + list(option.words)
                name = option.flag.partition(" ")[0]
                raise PlanError(f"{name} takes {' or '.join(words)}, not {value!r}")
    return cast(Options, options)


def check_count(what: str, count: object) -> None:
    if count is not None and not (isinstance(count, int) and 1 <= count <= WORKER_LIMIT):
        raise PlanError(f"{what} must be a whole number from 1 to {WORKER_LIMIT}, not {count!r}")
