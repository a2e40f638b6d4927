"""What `aotpack inspect` says of a tpu package, or of any other that holds StableHLO."""

from aotpack.runtime.package import Package
from aotpack.runtime.sizes import format_size
from aotpack.runtime.targets import Description
from aotpack.targets.program_inputs import block_tables
from aotpack.targets.tpu.run.index import INDEX, WEIGHTS, Bucket, Index, name_of


def describe(package: Package) -> Description:
    index: Index = package.json(INDEX)
    settings, facts = package.manifest["target_settings"], {}
    if "libtpu" in settings:  # it has executables
        facts["libtpu"] = " ".join(settings["libtpu"].split())
        if blocks := settings["blocks"]:
            groups = len(block_tables(package.manifest["programs"]["decoder"]))
            size, tokens = format_size(blocks * index["block_bytes"]), blocks * index["block_size"]
            shared = f", which {groups} cache groups share" if groups > 1 else ""
            facts["Compiled-in cache"] = f"{size}, for {tokens:,} tokens{shared}"
        parts = settings["bytes_per_chip"]
        each = ", ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size)
        facts["On each chip"] = f"{format_size(sum(parts.values()))} ({each})"
    for program in index["programs"].values():
        for bucket in program["buckets"]:
            if row := _bucket_facts(bucket):
                facts[f"Bucket {name_of(bucket)}"] = row
    return Description(
        weight_bytes=len(package.view(WEIGHTS)),
        cache_bytes_per_token=index["block_bytes"] / index["block_size"],
        state_bytes=index["state_bytes"],
        can_copy_state=True,
        facts=facts,
    )


def _bucket_facts(bucket: Bucket) -> str:
    facts = []
    if cost := bucket.get("cost"):
        work = f"{cost['flops'] / 1e9:,.2f} GFLOP and {format_size(cost['bytes'])} moved"
        facts.append(f"{work} on each chip (XLA's estimate, not measured)")
    if bucket.get("kernels_refused"):
        facts.append("plain ops, since libtpu refused a Pallas kernel")
    return "; ".join(facts)
