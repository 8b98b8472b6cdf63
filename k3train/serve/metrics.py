"""What `/metrics` gives Prometheus."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from k3train.inference.engine import Engine

_SECONDS = [round(10 ** (n / 3), 4) for n in range(-7, 10)]


def class_name(engine: Engine, number: int) -> str:
    """Its longest prompt."""
    return str(min(engine.cfg.budgets[number].longest, engine.cfg.capacity))


class EngineCollector(Collector):
    """It only reads sizes, so the engine's thread need not stop for it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Any]:
        engine, scheduler = self._engine, self._engine.scheduler
        choices = GaugeMetricFamily("k3train_choices", "Choices in the engine.", labels=["longest", "state"])
        for number, lane in enumerate(scheduler.lanes):
            choices.add_metric([class_name(engine, number), "running"], len(lane.seated))
            choices.add_metric([class_name(engine, number), "waiting"], len(lane.waiting))
        pages = GaugeMetricFamily("k3train_pages", "Pages of the pool.", labels=["use"])
        for use, count in scheduler.pool.counts().items():
            pages.add_metric([use], count)
        yield from (choices, pages)
        for name, text, count in (
            ("prefilled_tokens", "Prompt tokens that were computed.", engine.counts["prefilled"]),
            ("cached_tokens", "Prompt tokens from the prefix cache.", engine.counts["reused"]),
            ("preemptions", "Choices that gave up their pages.", engine.counts["preempted"]),
            ("drafted_tokens", "Guesses by the draft model.", engine.draft_stats["drafted"]),
            ("accepted_tokens", "Guesses that were kept.", engine.draft_stats["accepted"]),
        ):
            yield CounterMetricFamily(f"k3train_{name}", text, count)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "k3train", "registry": self.registry}
        timed: dict[str, Any] = own | {"labelnames": ["longest"], "buckets": _SECONDS}
        self.requests = Counter("requests", "For completions; 499 if the client left.", ["status"], **own)
        self.tokens = Counter("completion_tokens", "Tokens that were drawn.", **own)
        self.first_token = Histogram(
            "first_token_seconds", "From a request's coming to its first token.", **timed
        )
        self.duration = Histogram("request_seconds", "From a request's coming to its last token.", **timed)
