"""Lists the public interface of whichever aotpack is on the path, one name to a line.

usage: PYTHONPATH=tests python -m support.interface
"""

import asyncio
import dataclasses
import importlib
import inspect
import re
import typing
from importlib.metadata import entry_points
from importlib.resources import files
from pathlib import Path

import click
import torch

from aotpack import runtime
from aotpack.runtime.package import Package
from support.server import serving

PACKAGE = Path(__file__).parents[1] / "fixtures" / "format-1-cuda.pkg"
# "What is stable" in docs/plugins.md. None stands for all that the module exports.
MODULES = {
    "builder": None,
    "builder.compiler": "Compiler Variant",
    "builder.conformance": None,
    "builder.graph": "Graph op_name arguments_of value_of width_of weight_of",
    "builder.package_writer": "PackageWriter",
    "builder.weights": "Weight Matrix",
    "runtime": None,
    "runtime.errors": "AotpackError EngineError OptionError PackageError PluginError RequestError",
    "runtime.package": "Package",
    "runtime.targets": "Target TargetOption OpOverrides Executor ExecutorOptions RecurrentExecutor "
    "SamplingExecutor DeviceMemoryExecutor SnapshotExecutor PagedSnapshotExecutor "
    "LaunchingExecutor LaunchedStep PausingExecutor PausedRun Draw NOT_FINITE",
}
# Only these members of these classes are public, and their constructors are not.
PARTLY_PUBLIC = {
    "Graph": "inputs outputs calls weights signature",
    "Matrix": "name shape values format encoded",
    "Package": "name manifest view text json",
    "PackageWriter": "add add_json",
    "Weight": "name shape values",
}
PUBLIC_DUNDERS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
# The OpenAPI document leaves these out.
UNLISTED_ROUTES = [
    *("GET /", "GET /openapi.json", "GET /v1/models/"),
    *("POST /rerank", "POST /v1/score", "POST /v2/rerank"),
]


def call(name, positional, keywords=()):
    return f"{name}({', '.join([*positional, *(['*', *keywords] if keywords else [])])})"


def with_default(name, default):
    """`...` stands for a default that is not a plain value."""
    is_plain = isinstance(default, bool | int | float | str | None) or default in ((), [], {})
    return f"{name}={default!r}" if is_plain else f"{name}=..."


def signature(name, function):
    positional, keywords = [], []
    for each in inspect.signature(function).parameters.values():
        text = each.name + "/" * (each.kind is each.POSITIONAL_ONLY)
        if each.default is not each.empty:
            text = with_default(text, each.default)
        if each.kind is each.VAR_KEYWORD:
            for typed_dict in typing.get_args(each.annotation):
                keywords += [f"{key}=..." for key in getattr(typed_dict, "__annotations__", ())]
        elif each.kind is each.KEYWORD_ONLY:
            keywords.append(text)
        elif each.name != "self" and each.kind is not each.VAR_POSITIONAL:
            positional.append(text)
    return call(name, positional, keywords)


def describe(name, value):
    if not inspect.isroutine(value):
        yield name
        return
    yield signature(name, value)
    if inspect.iscoroutinefunction(value):
        yield f"{name} is awaited"


def describe_class(name, cls, instance):
    """`instance`, if there is one, shows the attributes that the constructor sets."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("aotpack")]
    members = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
    members |= set(getattr(instance, "__dict__", ()))
    if public := PARTLY_PUBLIC.get(cls.__name__):
        members &= set(public.split())
        yield name
    elif dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        yield signature(name, cls)
        members -= set(inspect.signature(cls).parameters)
    elif any("__init__" in vars(base) for base in own):
        yield signature(name, cls.__init__)
    else:
        yield name
    if issubclass(cls, Exception):
        bases = [base for base in cls.__mro__[1:] if base not in Exception.__mro__]
        yield from (f"{name} derives from {base.__name__}" for base in bases)
    for member in sorted(members):
        if not member.startswith("_") or member in PUBLIC_DUNDERS:
            yield from describe(f"{name}.{member}", getattr(cls, member, None))


def python_names():
    options = {"device": "cpu", "kv_cache_memory": "4M"}
    llm, async_llm = runtime.LLM(PACKAGE, **options), runtime.AsyncLLM(PACKAGE, **options)
    llm.close()
    asyncio.run(async_llm.close())
    instances = {
        type(x): x for x in (llm, async_llm, Package.open(PACKAGE), runtime.RequestError(""))
    }
    for path, names in MODULES.items():
        module = importlib.import_module(f"aotpack.{path}")
        for name in names.split() if names else module.__all__:
            value = getattr(module, name, None)
            if inspect.isclass(value):
                yield from describe_class(f"{path}.{name}", value, instances.get(value))
            elif isinstance(value, int):
                yield f"{path}.{name} is {value}"
            elif value is not None:
                yield from describe(f"{path}.{name}", value)


def ops():
    for path in ("builder.ops", "builder.recurrent_ops"):
        for name in dir(importlib.import_module(f"aotpack.{path}")):
            if hasattr(op := getattr(torch.ops.aotpack, name, None), "default"):
                arguments = [
                    with_default(each.name, each.default_value)
                    if each.has_default_value()
                    else each.name
                    for each in op.default._schema.arguments
                ]
                yield call(f"op {path}.{name}", arguments)


def commands():
    main = entry_points(group="console_scripts")["aotpack"].load()
    for name, command in {"": main, **main.commands}.items():
        positional, flags = [], []
        for each in command.get_params(click.Context(command)):
            if isinstance(each, click.Argument):
                positional.append(each.human_readable_name + "=..." * (not each.required))
                continue
            default = each.to_info_dict()["default"]
            flags += [flag if each.required else with_default(flag, default) for flag in each.opts]
            flags += [f"{flag}=..." for flag in each.secondary_opts]
        yield call(f"command aotpack {name}".strip(), positional, flags)


def routes():
    with serving(PACKAGE, "--device=cpu", "--kv-cache-memory=4M") as server:
        document = server.http.get("/openapi.json").json()
        for route in UNLISTED_ROUTES:
            if server.http.request(*route.split()).status_code not in (404, 405):
                yield f"route {route}"

    def fields(schema):
        if "$ref" in schema:
            return fields(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        forms = (*schema.get("anyOf", ()), *schema.get("oneOf", ()))
        return set(schema.get("properties", ())).union(*map(fields, forms))

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            name = f"route {method.upper()} {re.sub('{.*}', 'NAME', path)}"
            if body := operation.get("requestBody"):
                names = sorted(fields(body["content"]["application/json"]["schema"]))
                name = call(name, [], [f"{field}=..." for field in names])
            yield name


def c_names():
    for header in ("library/aotpack.h", "native/abi.h"):
        text = files("aotpack.targets.cpu").joinpath(header).read_text()
        text = " ".join(re.sub(r"(//|#).*", "", text).split())
        for declaration in re.findall(r"(?:AOTPACK_API|AOT_EXPORT) (.*?);", text):
            yield f"C {declaration}"
        for name, value in re.findall(r"(\w+) = (\d+),", text):
            yield f"C {name} is {value}"
        for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", text):
            members = [member.strip().replace(", ", ",") for member in body.split(";")[:-1]]
            yield call(f"C struct {name}", [f"{member}=..." for member in members])


def lines():
    return [*python_names(), *ops(), *commands(), *routes(), *c_names()]


if __name__ == "__main__":
    print("\n".join(lines()))
