"""What a package can be asked to do."""

from typing import Literal

from aotpack.runtime.errors import RequestError
from aotpack.runtime.package.manifest import Manifest, ModelSpec

Task = Literal["generate", "embed", "classify", "score"]


def tasks_of(model: ModelSpec) -> tuple[Task, ...]:
    if not (pooling := model.get("pooling")):
        return ("generate",)
    if pooling["task"] == "embed":
        return ("embed", "score")
    return ("classify", "score") if pooling["width"] == 1 else ("classify",)


def require_task(model: ModelSpec, task: Task) -> None:
    if task not in (tasks := tasks_of(model)):
        raise RequestError(f"this package cannot {task}; its tasks are: {', '.join(tasks)}")


def main_program(manifest: Manifest) -> str:
    """The one that each step runs."""
    return "encoder" if "encoder" in manifest["programs"] else "decoder"


def step_inputs(manifest: Manifest) -> set[str]:
    return {spec["name"] for spec in manifest["programs"][main_program(manifest)]["inputs"]}


def is_recurrent(manifest: Manifest) -> bool:
    return "state_slots" in step_inputs(manifest)
