"""Prometheus metrics under vLLM's names, and the periodic line in the log."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from aotpack.runtime.outputs.results import Stats

# vLLM's labels. Its `engine` numbers the data-parallel ranks, and here there is one.
_LABELS = ("model_name", "engine")
_ACCEPTED = "spec_decode_num_accepted_tokens"
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 5, 7.5)]
_TOKENS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]
_PROCESS = ProcessCollector(registry=None)

logger = logging.getLogger("aotpack")


class Metrics(Collector):
    def __init__(self, model_name: str, stats: Callable[[], Stats]) -> None:
        self._labels = (model_name, "0")
        self._stats = stats
        self._last_logged = stats(), time.monotonic()
        self.registry = CollectorRegistry()
        self.registry.register(self)

        make = self._histogram
        self.first_token = make("time_to_first_token_seconds", "From arrival to the first token.")
        self.inter_token = make("inter_token_latency_seconds", "From one token to the next.")
        self.latency = make("e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue_time = make("request_queue_time_seconds", "In the queue, before its first step.")
        self.inference_time = make("request_inference_time_seconds", "From then to the last token.")
        self.prefill_time = make("request_prefill_time_seconds", "From then to the first token.")
        self.decode_time = make("request_decode_time_seconds", "From the first token to the last.")
        self.time_per_token = make(
            "request_time_per_output_token_seconds", "A request's mean time between tokens."
        )
        self.prompt_tokens = make("request_prompt_tokens", "A request's prompt.", _TOKENS)
        self.output_tokens = make("request_generation_tokens", "A request's answer.", _TOKENS)
        self.longest_output = make(
            "request_max_num_generation_tokens", "The longest answer in a reply.", _TOKENS
        )
        ended = Counter(
            "vllm:request_success",
            "Requests that have ended.",
            (*_LABELS, "finished_reason"),
            registry=self.registry,
        )
        reasons = ("stop", "length", "abort", "error")
        self.ended = {reason: ended.labels(*self._labels, reason) for reason in reasons}
        meaning = "What open requests have of --image-memory."
        images = Gauge("aotpack:image_memory_bytes", meaning, _LABELS, registry=self.registry)
        self.image_memory = images.labels(*self._labels)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        rows = [
            (gauge, "num_requests_running", "Requests in the batch.", stats.running),
            (gauge, "num_requests_waiting", "Requests in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "Blocks in use, from 0 to 1.", _cache_use(stats)),
            (counter, "num_preemptions", "Requests put back in the queue.", stats.preemptions),
            (counter, "prompt_tokens", "Prompt tokens processed.", stats.prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", stats.generation_tokens),
            (counter, "prefix_cache_queries", "Tokens looked up.", stats.prefix_cache_queries),
            (counter, "prefix_cache_hits", "Tokens found in the cache.", stats.prefix_cache_hits),
        ]
        if stats.accepted_tokens_per_pos:
            rows += [
                (counter, "spec_decode_num_drafts", "Drafts checked.", stats.drafts),
                (counter, "spec_decode_num_draft_tokens", "Tokens in them.", stats.draft_tokens),
                (counter, _ACCEPTED, "Those that were right.", stats.accepted_tokens),
            ]
        for kind, name, meaning, value in rows:
            family = kind(f"vllm:{name}", meaning, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family
        if stats.accepted_tokens_per_pos:
            yield self._accepted_per_pos(stats)

    def _accepted_per_pos(self, stats: Stats) -> Metric:
        name, labels = f"vllm:{_ACCEPTED}_per_pos", (*_LABELS, "position")
        family = CounterMetricFamily(name, "The same, by place in the draft.", labels=labels)
        for position, value in enumerate(stats.accepted_tokens_per_pos):
            family.add_metric((*self._labels, str(position)), value)
        return family

    def log_throughput(self, names_the_model: bool) -> None:
        """Since the last call. It says nothing while the engine is idle."""
        stats, now = self._stats(), time.monotonic()
        (before, since), self._last_logged = self._last_logged, (stats, now)
        if stats.steps > before.steps or stats.running:
            logger.info(
                "%sPrompt throughput: %.1f tokens/s, generation throughput: %.1f tokens/s, "
                "running: %d, waiting: %d, KV cache usage: %.1f%%, prefix cache hits: %.1f%%",
                f"{self._labels[0]}: " if names_the_model else "",
                (stats.prompt_tokens - before.prompt_tokens) / (now - since),
                (stats.generation_tokens - before.generation_tokens) / (now - since),
                stats.running,
                stats.waiting,
                100 * _cache_use(stats),
                100 * stats.prefix_cache_hits / max(1, stats.prefix_cache_queries),
            )

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        edges = [round(edge, 6) for edge in buckets]
        family = Histogram(f"vllm:{name}", meaning, _LABELS, buckets=edges, registry=self.registry)
        return family.labels(*self._labels)


class AllMetrics(Collector):
    """The process's, and each model's. A name may come only once, with all its samples."""

    def __init__(self, of_models: Iterable[Metrics]) -> None:
        self._collectors: list[Collector] = [_PROCESS, *(each.registry for each in of_models)]

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for family in (each for collector in self._collectors for each in collector.collect()):
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples
        return families.values()


def _cache_use(stats: Stats) -> float:
    return 1 - stats.free_blocks / stats.total_blocks if stats.total_blocks else 0
