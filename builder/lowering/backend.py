"""A target's build half, with the lowerings that plugins put in place of its own."""

from collections.abc import Callable, Mapping
from importlib.metadata import entry_points

from aotpack.builder.compiler import Compiler, Lowering
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import Graph, op_name
from aotpack.builder.lowering.decompose import decomposable, decompose
from aotpack.builder.ops import OPS, PAGED_ATTENTIONS
from aotpack.builder.passes.cache_groups import split_cache
from aotpack.builder.passes.dump import dump_graph, dumping, run_passes
from aotpack.builder.passes.residual_streams import scale_residual_streams
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.forms import Forms
from aotpack.runtime import targets
from aotpack.runtime.errors import OptionError, PluginError
from aotpack.runtime.package.cache_groups import plain_groups
from aotpack.runtime.package.manifest import CacheGroup

BUILT_IN, DECOMPOSED, PLAIN = "built in", "decomposed", "plain ops"


class Backend:
    def __init__(
        self, name: str, weights: str, options: Mapping[str, str | int], progress: Progress
    ) -> None:
        self.target = target = targets.find_target(name)
        if weights not in target.weight_formats:
            formats = ", ".join(target.weight_formats)
            raise OptionError(f"--weights {weights} is not among the {name} target's: {formats}")
        self.options = {option.name: option.default for option in target.options}
        if unknown := min(options.keys() - self.options.keys(), default=None):
            raise OptionError(
                f"--{unknown.replace('_', '-')} is not an option of the {name} target"
            )
        self.options.update(options)
        targets.require_modules(target, target.build_needs)
        self.lowerings, self.providers = find_lowerings(target, progress.warn)
        compiler: type[Compiler] = targets.resolve(target.compiler, name)
        self.compiler = compiler(weights, self.options, self.lowerings)
        self.float16_activations: bool = getattr(self.compiler, "float16_activations", False)
        self.forms = Forms(
            centered_int4=getattr(self.compiler, "centered_int4", False),
            rotated_for=getattr(self.compiler, "rotated_for", ()),
        )

    def prepare(self, graphs: Mapping[str, Graph]) -> dict[str, str]:
        """Leaves only ops that have a lowering. Returns which implementation each op got."""
        # Only a tower: it costs two ops a layer, which would slow each step of a decoder.
        if self.float16_activations and "vision" in graphs:
            run_passes("vision", graphs["vision"], scale_residual_streams)
        chosen, decomposed = dict[str, str](), decomposable(self.lowerings)
        for program, graph in graphs.items():
            chosen |= dict.fromkeys(decompose(graph, decomposed), DECOMPOSED)
            dump_graph(program, "decompose", graph)
            for name in (str(op_name(node)) for node in graph.calls()):
                if name not in self.lowerings:
                    raise self._refusal(name)
                chosen[name] = self.providers[name]
        with dumping(None):  # a check may lower the graphs, which have no weight formats yet
            self.compiler.check(graphs)
        if plain_ops := getattr(self.compiler, "plain_ops", None):
            chosen |= {name: PLAIN for name in plain_ops(graphs) if chosen[name] == BUILT_IN}
        return dict(sorted(chosen.items()))

    def split_cache(
        self, graphs: Mapping[str, Graph], max_model_len: int
    ) -> tuple[dict[str, Graph], list[CacheGroup]]:
        """The graphs to compile, and their cache groups. Those given keep their one block table."""
        if "decoder" not in graphs:
            return dict(graphs), []
        decoder = graphs["decoder"]
        takes_groups = getattr(self.compiler, "takes_cache_groups", None)
        # A plugin's attention may not know that it shares its blocks.
        is_own = all(self.providers.get(op, BUILT_IN) == BUILT_IN for op in PAGED_ATTENTIONS)
        if not (is_own and takes_groups and takes_groups(decoder)):
            return dict(graphs), plain_groups([node.name for node in decoder.inputs])
        decoder = decoder.clone()
        return {**graphs, "decoder": decoder}, split_cache(decoder, max_model_len)

    def _refusal(self, op: str) -> UnsupportedModelError:
        reason = f"the {self.target.name} target has no lowering for the op {op}"
        note = OPS[op].refusal_note
        return UnsupportedModelError(f"{reason}, {note}" if note else reason)


def find_lowerings(
    target: targets.Target, warn: Callable[[str], None]
) -> tuple[dict[str, Lowering], dict[str, str]]:
    """Each op's lowering, and who provides it. A broken plugin is reported and left out."""
    lowerings = dict(targets.resolve(target.lowerings, target.name))
    providers = dict.fromkeys(lowerings, BUILT_IN)
    for entry in sorted(entry_points(group=targets.OVERRIDES_GROUP), key=lambda entry: entry.name):
        try:
            plugin = targets.load_plugin(entry, targets.OpOverrides)
            if plugin.target != target.name:
                continue
            overrides = targets.resolve(plugin.lowerings, entry.name)
            _check_overrides(entry.name, overrides, providers)
        except PluginError as error:
            warn(f"{error}. It is left out.")
            continue
        lowerings.update(overrides)
        providers.update(dict.fromkeys(overrides, f"plugin {entry.name}"))
    return lowerings, providers


def _check_overrides(plugin: str, overrides: object, providers: Mapping[str, str]) -> None:
    if not isinstance(overrides, Mapping):
        raise PluginError(f"plugin {plugin} is broken: its lowerings are not a mapping")
    for name in overrides:
        if name not in OPS or OPS[name].is_internal:
            raise PluginError(f"plugin {plugin} is broken: there is no op {name!r}")
        if providers.get(name, BUILT_IN) != BUILT_IN:
            raise PluginError(f"plugin {plugin} overrides {name}, and so does {providers[name]}")
