"""/pooling, in vLLM's form: a package's own vector for each input, whatever its task."""

from typing import Literal

from aotpack.runtime.errors import RequestError
from aotpack.runtime.server.handler import Json
from aotpack.runtime.server.models import Wanted
from aotpack.runtime.server.service import Service
from aotpack.runtime.server.vllm.pooling import InputHandler, encoded_vectors
from aotpack.runtime.server.vllm.protocol import VectorRequest
from aotpack.runtime.targets import Array


class PlainPoolingRequest(VectorRequest):
    task: Literal["embed", "classify"] | None = None  # no package gives a vector for each token


class PlainPoolingHandler(InputHandler[PlainPoolingRequest]):
    def __init__(self, service: Service, request: PlainPoolingRequest) -> None:
        super().__init__(service, request)
        if not (spec := service.frontend.model.get("pooling")):
            raise RequestError(f"{service.names[0]} generates text, and cannot pool", "model")
        if request.task not in (None, spec["task"]):
            raise RequestError(f"this package's task is {spec['task']}, not {request.task}", "task")

    @classmethod
    def wanted(cls, request: PlainPoolingRequest) -> Wanted:
        return request.task or "pool"

    def dimensions(self) -> int | None:
        return self.request.dimensions

    def results(self, vectors: Array) -> Json:
        rows = enumerate(encoded_vectors(vectors, self.request.encoding_format))
        return {"data": [{"index": i, "object": "pooling", "data": row} for i, row in rows]}
