"""Makes altered copies of a package."""

import copy

from aotpack.builder.package_writer import writing
from aotpack.runtime.package import Package


def altered(source, destination, change=lambda manifest: None, members=None):
    """`change(manifest)` edits the manifest in place. `members` has new contents for some."""
    package = Package.open(source)
    manifest, members = copy.deepcopy(package.manifest), members or {}
    change(manifest)
    with writing(destination) as writer:
        for member in package.manifest["members"]:
            writer.add(member, [members.get(member, package.view(member))])
        manifest["members"] = {**manifest["members"], **{x: writer.members[x] for x in members}}
        writer.add_manifest(manifest)
    return destination
