"""The options of `aotpack run` that `LLM` does not take."""

from dataclasses import dataclass

from aotpack.runtime.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: tuple[str, ...] = ()
    served_model_name: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    max_body_size: int = 64 << 20  # eight photos of 6 MB, in base64
    image_memory: int = 1 << 30
    max_num_queued_reqs: int = 1024
    shutdown_timeout: float = 25  # within the 30 seconds that Kubernetes allows by default
    log_stats_interval: float = 10
    disable_log_stats: bool = False
    disable_uvicorn_access_log: bool = False

    def __post_init__(self) -> None:
        # An unset shell variable must not open the server to everyone.
        for name in ("host", "api_key", "served_model_name", "allowed_origins"):
            value = getattr(self, name)
            if not all(text.strip() for text in ([value] if isinstance(value, str) else value)):
                raise OptionError(f"--{name.replace('_', '-')} must not be empty")
