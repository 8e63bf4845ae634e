"""What `/metrics` tells Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "stillrun_requests",
            "That have ended. 499 is a client that hung up.",
            ["route", "status"],
            registry=registry,
        )
        self.seconds = Histogram(
            "stillrun_request_seconds", "From a request to its end.", ["route"], registry=registry, buckets=SECONDS
        )
        self.first_token = Histogram(
            "stillrun_first_token_seconds", "From a request to its first token.", registry=registry, buckets=SECONDS
        )
        self.tokens = Counter("stillrun_tokens", "As `usage` counts them.", ["kind"], registry=registry)

    def watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"stillrun_{name}", meaning, registry=self.registry).set_function(read)
