"""The groups of layers whose memory the engine manages together."""

from collections.abc import Collection

from aotpack.runtime.package.manifest import CacheGroup, Manifest
from aotpack.runtime.package.tasks import step_inputs


def cache_groups(manifest: Manifest) -> list[CacheGroup]:
    """An encoder has none."""
    return manifest["model"].get("cache_groups") or plain_groups(step_inputs(manifest))


def plain_groups(inputs: Collection[str]) -> list[CacheGroup]:
    """Of a program with these inputs that keeps every token in every attention layer."""
    groups = [
        CacheGroup(kind="full", input="block_table"),
        CacheGroup(kind="recurrent", input="state_slots"),
    ]
    return [group for group in groups if group["input"] in inputs]
