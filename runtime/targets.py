"""The registry of targets, and what the engine needs from a target's run half."""

import pkgutil
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from aotpack.runtime.errors import OptionError, PluginError
from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import is_recurrent

PROTOCOL_VERSION = 1
TARGETS_GROUP = "aotpack.targets"
OVERRIDES_GROUP = "aotpack.ops"
NOT_FINITE = -1  # in place of the token of a row whose logits hold a NaN, or have no finite peak

Array = NDArray[Any]
Plugin = TypeVar("Plugin", "Target", "OpOverrides")


@dataclass(frozen=True, kw_only=True)
class TargetOption:
    """A flag of `aotpack build`, and a key of `build(target_options=...)`."""

    name: str  # such as tensor_parallel_size, for --tensor-parallel-size
    help: str
    default: str | int
    repeatable: bool = False  # the flag's values are then joined by commas


@dataclass(frozen=True, kw_only=True)
class Target:
    """What an `aotpack.targets` entry point names. Importing it must import neither half.

    Its parts are named as "module:attribute".
    """

    protocol: int
    name: str
    summary: str
    weight_formats: tuple[str, ...]
    lowerings: str  # a mapping from op names to functions, which only the compiler calls
    compiler: str  # a `builder.compiler.Compiler` class
    executor: str  # an `Executor` class
    options: tuple[TargetOption, ...] = ()
    build_needs: tuple[str, ...] = ()  # modules, beyond the builder's own
    run_needs: tuple[str, ...] = ()
    requirement: str = ""  # what pip installs them by, such as "aotpack[xpu]"
    # For each of them that exists for one kind of host only, what `uname -sm` prints there.
    only_on: Mapping[str, str] = field(default_factory=dict, hash=False)
    hardware: str = ""  # what this target has been run on, and what it has not
    # A function (package, platform or None) -> {path: bytes}: what `aotpack unpack` writes in
    # place of the members as they are.
    unpacker: str | None = None
    # A function (package) -> {path: [bytes, ...]}: what `aotpack unpack --sources` writes, each
    # file in parts.
    source_unpacker: str | None = None
    # A function (package) -> `Description`. It runs none of the package's code, and imports none
    # of `run_needs`.
    describer: str | None = None


@dataclass(frozen=True, kw_only=True)
class Description:
    """What `aotpack inspect` says of a package, and only its target can read."""

    weight_bytes: int
    cache_bytes_per_token: float  # in one cache group
    state_bytes: int = 0  # of the recurrent layers, for one request
    can_copy_state: bool = False  # its executor is a `SnapshotExecutor`
    is_batch_invariant: bool = False  # no bit of a result depends on its batch, chunks or a hit
    options: Mapping[str, str] = field(default_factory=dict)  # what one such as "host" came to
    facts: Mapping[str, str] = field(default_factory=dict)  # more rows, by their titles


@dataclass(frozen=True, kw_only=True)
class OpOverrides:
    """What an `aotpack.ops` entry point names: lowerings that replace some of a target's own."""

    protocol: int
    target: str
    lowerings: str


@dataclass(frozen=True, kw_only=True)
class ExecutorOptions:
    device: str | None
    threads: int
    max_num_seqs: int  # the most requests, and the most tokens, in one step
    max_num_batched_tokens: int


class Executor(Protocol):
    """Runs a package's programs, and owns their cache. It is called by one thread at a time."""

    device: str
    block_size: int  # tokens
    block_bytes: int
    max_blocks: int | None  # where the cache's size was fixed at build time

    def __init__(self, package: Package, options: ExecutorOptions) -> None:
        """`options.device` is None for the target's own device, and "cpu" for its check route."""

    @staticmethod
    def find_device() -> str | None:
        """What a package would run on here, by default."""

    def allocate_cache(self, blocks: int) -> None: ...

    def run(self, program: str, inputs: Mapping[str, Array]) -> list[Array]:
        """Takes every input of the program but the cache. The caller owns the results."""

    def close(self) -> None: ...


class RecurrentExecutor(Executor, Protocol):
    """What an executor adds to run a decoder that takes `state_slots`."""

    state_bytes: int  # of one slot

    def allocate_state(self, slots: int) -> None: ...


class SnapshotExecutor(RecurrentExecutor, Protocol):
    """What that may add, so that a recurrent model gets prefix caching and speculation."""

    can_copy_state: bool
    max_slots: int | None  # where their number was fixed at build time

    def copy_state(self, source: int, target: int) -> None:
        """From one slot to another. It is called between steps."""


class PagedSnapshotExecutor(SnapshotExecutor, Protocol):
    """What that may add if a block can hold any bytes. Otherwise snapshots take idle slots."""

    can_page_state: bool

    def save_state(self, slot: int, blocks: Sequence[int]) -> None:
        """To as few blocks as hold `state_bytes`."""

    def load_state(self, slot: int, blocks: Sequence[int]) -> None: ...


class DeviceMemoryExecutor(Executor, Protocol):
    """What an executor adds if its cache is not in the host's memory.

    It may add `memory_use()` too, which gives the device's bytes and those that it has taken.
    """

    def free_memory(self) -> int | None:
        """Bytes, with the weights loaded. None where it runs on the host after all."""


class Draw(NamedTuple):
    """How to draw one token. `engine/topk_topp_sampler.py` gives the meaning."""

    seed: int  # of 64 bits
    position: int  # in the answer
    row: int
    top_k: int  # 0 for no limit
    temperature: float  # 0 for the likeliest token
    top_p: float
    min_p: float


class SamplingExecutor(Executor, Protocol):
    """What an executor may add, to draw tokens faster than numpy does."""

    can_sample: bool

    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]:
        """A token for each draw, from logits that `run` gave."""


class LaunchedStep(Protocol):
    def wait(self, rows: int) -> tuple[Array, list[int]]:
        """The first `rows` rows of the output, and a token for each draw."""


class LaunchingExecutor(Executor, Protocol):
    """What an executor may add, to draw tokens on its device, while Python does other work."""

    can_launch: bool

    def launch(
        self, program: str, inputs: Mapping[str, Array], draws: Sequence[Draw]
    ) -> LaunchedStep:
        """Starts a step, and returns at once. The next call that it gets is the step's `wait`."""


class PausedRun(Protocol):
    def resume(self, seconds: float) -> list[Array] | None:
        """Gives it about that long, and always some progress. Returns the outputs at the end."""

    def cancel(self) -> None:
        """Nobody will resume it. It should stop, if its device can stop safely."""


class PausingExecutor(Executor, Protocol):
    """What an executor may add, so that steps go on while a vision tower runs."""

    can_pause: bool

    def begin(self, program: str, inputs: Mapping[str, Array]) -> PausedRun:
        """As `run`, but other programs may run between its calls. There is one at a time."""


def can_go_back(package: Package, executor: Executor) -> bool:
    """To a cached prefix, or to before a draft."""
    return not is_recurrent(package.manifest) or getattr(executor, "can_copy_state", False)


def target_names() -> list[str]:
    return sorted(entry_points(group=TARGETS_GROUP).names)


def find_target(name: str) -> Target:
    found = entry_points(group=TARGETS_GROUP, name=name)
    if not found:
        raise OptionError(f"unknown target {name!r}; installed: {', '.join(target_names())}")
    target = load_plugin(found[name], Target)
    if target.name != name:  # packages go by the one, and op plugins by the other
        raise PluginError(f"plugin {name} is broken: its Target is named {target.name!r}")
    return target


def load_plugin(entry: EntryPoint, kind: type[Plugin]) -> Plugin:
    plugin = resolve(entry.value, entry.name)
    if not isinstance(plugin, kind):
        raise PluginError(f"plugin {entry.name} is broken: {entry.value} is no {kind.__name__}")
    if plugin.protocol != PROTOCOL_VERSION:
        raise PluginError(
            f"plugin {entry.name} speaks protocol {plugin.protocol}, and this aotpack speaks "
            f"{PROTOCOL_VERSION}. Upgrade the older of the two."
        )
    return plugin


def resolve(reference: str, plugin: str) -> Any:
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:  # importing runs the plugin's own code
        raise PluginError(f"plugin {plugin} is broken: {reference} raised {error!r}") from error


def is_installed(module: str) -> bool:
    try:
        return bool(find_spec(module))
    except ImportError:  # of the package that it is in
        return False


def how_to_install(*requirements: str) -> str:
    """Our own extras come from a clone: on PyPI, our name could be a stranger's package."""
    extras, others = [], []
    for requirement in dict.fromkeys(requirements):
        if ours := re.fullmatch(r"aotpack\[(.+)\]", requirement):
            extras.append(ours[1])
        else:
            others.append(requirement)
    steps = [f'run pip install ".[{",".join(extras)}]" in a clone of aotpack'] if extras else []
    return " and ".join([*steps, *(f"install {other}" for other in others)])


def why_not_installable(target: Target, modules: tuple[str, ...]) -> str | None:
    host = f"{platform.system()} {platform.machine()}"
    for module in modules:
        if (only_host := target.only_on.get(module, host)) != host and not is_installed(module):
            return f"needs {module}, which exists only for {only_host}, and this is {host}"
    return None


def require_modules(target: Target, modules: tuple[str, ...]) -> None:
    if reason := why_not_installable(target, modules):
        raise PluginError(f"the {target.name} target {reason}")
    if missing := [module for module in modules if not is_installed(module)]:
        remedy = how_to_install(target.requirement or "it")
        raise PluginError(f"the {target.name} target needs {missing[0]}: {remedy}")


def executor_class(target: Target) -> type[Executor]:
    require_modules(target, target.run_needs)
    executor: type[Executor] = resolve(target.executor, target.name)
    return executor


def open_executor(package: Package, options: ExecutorOptions) -> Executor:
    return executor_class(find_target(package.manifest["target"]))(package, options)
