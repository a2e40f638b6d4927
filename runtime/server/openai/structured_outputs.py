"""The grammar that a request asks of its answer, by either of its fields."""

from aotpack.runtime.engine.grammars.sources import GrammarSpec, grammar_spec
from aotpack.runtime.errors import RequestError
from aotpack.runtime.params.structured_outputs import StructuredOutputsParams
from aotpack.runtime.server.openai.protocol import GenerationRequest


def answer_grammar(request: GenerationRequest) -> GrammarSpec | None:
    wanted = request.response_format
    if wanted is None or wanted.type == "text":
        if request.structured_outputs is None:
            return None
        params = StructuredOutputsParams(**request.structured_outputs.model_dump(by_alias=True))
        return grammar_spec(params)
    if request.structured_outputs is not None:
        message = "give response_format or structured_outputs, not both"
        raise RequestError(message, "structured_outputs")
    if wanted.type == "json_object":
        params = StructuredOutputsParams(json_object=True)
    elif wanted.json_schema:
        params = StructuredOutputsParams(json=wanted.json_schema.schema_)
    else:
        field = "response_format.json_schema"
        raise RequestError(f"{field} is needed when the type is json_schema", field)
    return grammar_spec(params, "response_format")
