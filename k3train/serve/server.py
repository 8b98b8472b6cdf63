"""A server's life: it listens, loads and compiles, serves, and on a signal drains."""

import contextlib
import gc
import socket
import threading
from collections.abc import Callable, Iterator, Sequence

import uvicorn
from rich.progress import track

from k3train.console import console, log
from k3train.execution.model import Model
from k3train.inference.engine import Engine
from k3train.inference.sizes import EngineConfig
from k3train.runtime import hosts
from k3train.runtime.signals import catching_signals, stop_requested
from k3train.serve.app import Api
from k3train.serve.jobs import Served
from k3train.serve.listening import address_of
from k3train.serve.service import Service
from k3train.serve.worker import Worker

# Longer than the clients' own, so that the server never closes a connection as a request sets out on it.
_KEEP_ALIVE_SECONDS = 75


class Http:
    """The server, in a thread of its own, as the devices and the signals need the main one."""

    def __init__(self, api: Api, listener: socket.socket, drain_seconds: int) -> None:
        # Its own config for logging would close every handler that the process has.
        config = uvicorn.Config(
            api.app, lifespan="off", ws="none", log_config=None, log_level="error", access_log=False
        )
        config.timeout_keep_alive, config.timeout_graceful_shutdown = _KEEP_ALIVE_SECONDS, drain_seconds
        self.api, self.url, self._server = api, f"http://{address_of(listener)}/v1", uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="http", daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """New connections are refused, and the requests that have come are answered."""
        if not self._server.should_exit:
            log.info("Finishing the requests that have come.")
        self._server.should_exit = True

    def has_ended(self) -> bool:
        return not self._thread.is_alive()


def ready_engine(cfg: EngineConfig, model: Callable[[], Model]) -> tuple[Engine, Callable[[bool], bool]]:
    """With every program compiled; and `hosts.any_host` for its mesh."""
    engine, weights = Engine(cfg), model()
    engine.load(weights)
    any_host = hosts.any_host(weights.mesh) if weights.mesh else bool
    del weights
    layout = engine.scheduler.layout
    size = layout.pages * layout.page_bytes / 2**30
    hashing = f" A hash block is {layout.block} tokens, and a checkpoint {layout.groups} pages." * cfg.caches
    log.info(f"Each device has {layout.pages:,} pages of {layout.page:,} tokens, in {size:.2f} GiB.{hashing}")
    for rehearse in track(engine.rehearsals(), "Compiling", console=console, disable=not hosts.is_leader()):
        rehearse()
    return engine, any_host


@contextlib.contextmanager
def _short_collections() -> Iterator[None]:
    """Else each full collection would walk all that tracing has left, while every client waits."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def serve(
    http: Http | None, served: Served, cfg: EngineConfig, queues: Sequence[int], model: Callable[[], Model]
) -> None:
    """Until a signal to any process. Only process 0 has `http`."""
    engine, any_host = ready_engine(cfg, model)
    worker = Worker(engine)

    def is_over() -> bool:
        if bool(any_host(stop_requested())) and http:
            http.drain()
        return bool(http and http.has_ended())

    with catching_signals(), _short_collections():
        if not http:
            return worker.run(lambda updates: None, is_over)
        http.api.service = service = Service(served, worker, queues, http.api.metrics)
        log.info(f"Serving the model {served.names[0]!r} at {http.url}")
        worker.run(service.tell, is_over)
