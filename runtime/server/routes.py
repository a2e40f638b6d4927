"""The routes that take a body, which a batch calls too."""

from typing import Any, NamedTuple

from aotpack.runtime.server.anthropic import protocol as anthropic
from aotpack.runtime.server.anthropic.messages import CountTokensHandler, MessagesHandler
from aotpack.runtime.server.handler import Handler
from aotpack.runtime.server.openai import protocol as openai
from aotpack.runtime.server.openai.chat import ChatHandler
from aotpack.runtime.server.openai.completions import CompletionHandler
from aotpack.runtime.server.responses.handler import ResponsesHandler
from aotpack.runtime.server.responses.protocol import ResponsesRequest
from aotpack.runtime.server.vllm import pooling, tokenization
from aotpack.runtime.server.vllm import protocol as vllm
from aotpack.runtime.server.vllm.plain_pooling import PlainPoolingHandler, PlainPoolingRequest


class Route(NamedTuple):
    name: str  # of its operation
    body: Any  # its type, which may be a union
    handler: type[Handler[Any]]


POST_ROUTES = {
    "/v1/chat/completions": Route("create_chat_completion", openai.ChatRequest, ChatHandler),
    "/v1/completions": Route("create_completion", openai.CompletionRequest, CompletionHandler),
    "/v1/responses": Route("create_response", ResponsesRequest, ResponsesHandler),
    "/v1/messages": Route("create_message", anthropic.MessagesRequest, MessagesHandler),
    "/v1/messages/count_tokens": Route(
        "count_tokens", anthropic.CountTokensRequest, CountTokensHandler
    ),
    "/v1/embeddings": Route("create_embedding", vllm.EmbeddingRequest, pooling.EmbeddingHandler),
    "/classify": Route("classify", vllm.InputRequest, pooling.ClassifyHandler),
    "/pooling": Route("pool", PlainPoolingRequest, PlainPoolingHandler),
    "/score": Route("score", vllm.ScoreRequest, pooling.ScoreHandler),
    "/v1/rerank": Route("rerank", vllm.RerankRequest, pooling.RerankHandler),
    "/tokenize": Route("tokenize", vllm.TokenizeRequest, tokenization.TokenizeHandler),
    "/detokenize": Route("detokenize", vllm.DetokenizeRequest, tokenization.DetokenizeHandler),
}
ALIASES = {"/v1/score": "/score", "/rerank": "/v1/rerank", "/v2/rerank": "/v1/rerank"}
