"""The packages that one server has, and which of them a request is for."""

import asyncio
from collections.abc import Sequence
from typing import Literal

from aotpack.runtime.api.frontend import Frontend
from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import Task, tasks_of
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.options import ServerOptions
from aotpack.runtime.server.resources import Resources
from aotpack.runtime.server.service import Service

Wanted = Task | Literal["pool"] | None  # "pool" is any task but to generate


class Models:
    """It lives on the event loop, and closes the frontends that it is given."""

    def __init__(self, options: ServerOptions) -> None:
        self.resources = Resources(options)
        self.services: list[Service] = []
        self.draining: list[Service] = []  # replaced ones, until their last requests end
        self._queue_length = options.max_num_queued_reqs

    @property
    def names(self) -> list[str]:
        return [name for service in self.services for name in service.names]

    def add(self, package: Package, frontend: Frontend, names: tuple[str, ...]) -> None:
        self.services.append(Service(package, frontend, names, self.resources, self._queue_length))

    def replace(self, index: int, package: Package, frontend: Frontend) -> None:
        """New requests go to this package at once. The old one is left `draining`."""
        old = self.services[index]
        new = Service(package, frontend, old.names, self.resources, self._queue_length)
        self.services[index] = new
        self.draining.append(old)

    async def retire(self, service: Service) -> None:
        await service.wait_until_unused()
        await asyncio.to_thread(service.frontend.close)
        self.draining.remove(service)

    def resolve(self, name: str | None, task: Wanted = None) -> Service:
        """With no name, the one package that suits the task."""
        if name:
            for service in self.services:
                if name in service.names:
                    return service
            message = f"the model {name!r} does not exist; this server has {', '.join(self.names)}"
            raise HttpError(404, message, "model", "model_not_found")
        if len(self.services) == 1:
            return self.services[0]  # whose handler names the tasks that it has, if not this one
        suited = _suited(self.services, task)
        if len(suited) == 1:
            return suited[0]
        if not suited:
            raise HttpError(400, f"none of this server's models can {task}", "model")
        choices = ", ".join(service.names[0] for service in suited)
        raise HttpError(400, f"model must be given, as one of {choices}", "model")

    def close(self) -> None:
        """While the loop is still there to receive the engines' last events."""
        for service in (*self.services, *self.draining):
            service.frontend.close()
        self.resources.close()


def _suited(services: Sequence[Service], task: Wanted) -> Sequence[Service]:
    def having(wanted: Task, among: Sequence[Service] = services) -> list[Service]:
        return [service for service in among if wanted in tasks_of(service.frontend.model)]

    if task is None:
        return having("generate") or services
    if task == "pool":
        return [service for service in services if "pooling" in service.frontend.model]
    if task == "score":  # an embedder can score too, but a reranker is there for that
        return having("classify", having(task)) or having(task)
    return having(task)
