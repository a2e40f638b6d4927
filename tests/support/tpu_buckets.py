"""A build goes on when libtpu refuses a kernel, so a test of libtpu has to look."""

from aotpack.targets.tpu.run.index import INDEX, name_of


def refused_buckets(package):
    programs = package.json(INDEX)["programs"].values()
    return [
        name_of(x) for program in programs for x in program["buckets"] if "kernels_refused" in x
    ]
