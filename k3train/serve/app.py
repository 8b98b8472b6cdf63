"""The endpoints."""

import functools
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from k3train.errors import InputError
from k3train.serve import bodies, jobs
from k3train.serve.choices import ChatChoice, Choice, TextChoice
from k3train.serve.errors import ApiError
from k3train.serve.metrics import Metrics
from k3train.serve.responses import Job
from k3train.serve.service import LEFT, Service, error_response

# Beside two for each token of the context.
_MOST_VALUES = 2**19
# Bodies are parsed and tokenised in threads. Large ones have their own, so they keep no small one waiting.
_THREADS, _SMALL_BODY = 2, 2**14
# What may wait for them: the bytes of so many of the largest bodies, and so many requests.
_WAITING_BODIES, _WAITING_REQUESTS = 16, 1024
_UPLOAD_SECONDS = 120


def _as_api_error(request: Request, error: Exception) -> ApiError:
    if isinstance(error, HTTPException):
        return ApiError(f"{error.detail}: {request.method} {request.url.path[:80]}", status=error.status_code)
    if isinstance(error, InputError):
        return ApiError(str(error))
    if isinstance(error, ClientDisconnect):
        return ApiError("The client has left.", status=LEFT)
    return error if isinstance(error, ApiError) else ApiError("The server failed. See its log.", status=500)


class Api:
    """It answers 503 until it is given its `service`."""

    def __init__(self, api_key: str | None, most_bytes: int) -> None:
        self._key, self._most_bytes, self._started = api_key, most_bytes, int(time.time())
        self.metrics, self._threads = Metrics(), [anyio.CapacityLimiter(_THREADS) for _ in range(2)]
        self.service: Service | None = None
        self._unread = 0
        routes = [
            Route("/health", self.health),
            Route("/metrics", self.show_metrics),
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.models),
            Route("/v1/completions", functools.partial(self.complete, bodies.Completion), methods=["POST"]),
            Route("/v1/chat/completions", functools.partial(self.complete, bodies.Chat), methods=["POST"]),
            # lm-eval looks for these three.
            Route("/tokenizer_info", self.tokenizer_info),
            Route("/tokenize", self.tokenize, methods=["POST"]),
            Route("/detokenize", self.detokenize, methods=["POST"]),
        ]
        kinds = ApiError, InputError, HTTPException, ClientDisconnect, Exception
        self.app = Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, self._refuse))

    async def _refuse(self, request: Request, error: Exception) -> Response:
        found = _as_api_error(request, error)
        if request.url.path.endswith("/completions"):
            self.metrics.requests.labels(found.status).inc()
        return error_response(found)

    def _check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.strip().encode("latin-1"), (self._key or "").encode())
        if self._key and not (is_right and scheme.lower() == "bearer"):
            raise ApiError("The API key is missing or wrong.", code="invalid_api_key", status=401)

    def _ready(self, request: Request | None = None) -> Service:
        if request is not None:
            self._check_key(request)
        if not self.service:
            raise ApiError("The model is still loading.", code="loading", status=503)
        return self.service

    async def _read(self, request: Request, kind: type[bodies.Body], then: Callable) -> Any:
        """`then(body, its JSON)`, in a thread."""
        served, content = self._ready(request).served, bytearray()
        # A web page can send other types to a server on this machine without asking the browser's leave.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("The header Content-Type must be application/json.", status=415)
        too_large = f"The body has more than {self._most_bytes:,} bytes."
        busy = "Too many requests wait to be read. Try again."
        if int(request.headers.get("content-length", 0)) > self._most_bytes:
            raise ApiError(too_large, status=413)

        def work() -> Any:
            given = bodies.read_json(bytes(content), _MOST_VALUES + 2 * served.context)
            if bodies.fewest_tokens(given) > served.context:
                raise served.too_long("messages")
            body = bodies.checked(kind, given)
            served.check_name(given.get("model"))
            return then(body, given)

        try:
            with anyio.fail_after(_UPLOAD_SECONDS):
                async for part in request.stream():
                    content += part
                    self._unread += len(part)
                    if len(content) > self._most_bytes:
                        raise ApiError(too_large, status=413)
                    if len(content) > _SMALL_BODY and self._unread > _WAITING_BODIES * self._most_bytes:
                        raise ApiError(busy, code="rate_limit_exceeded", status=429)
            threads = self._threads[len(content) > _SMALL_BODY or b"image_url" in content]
            if threads.statistics().tasks_waiting >= _WAITING_REQUESTS:
                raise ApiError(busy, code="rate_limit_exceeded", status=429)
            return await anyio.to_thread.run_sync(work, limiter=threads)
        except TimeoutError:
            raise ApiError(f"The body took more than {_UPLOAD_SECONDS} s to come.", status=408) from None
        finally:
            self._unread -= len(content)

    async def health(self, request: Request) -> Response:
        self._ready()
        return JSONResponse({"status": "ok"})

    async def show_metrics(self, request: Request) -> Response:
        self._check_key(request)
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        (served := self._ready(request).served).check_name(name := request.path_params.get("name"))
        model = {"id": served.names[0], "object": "model", "created": self._started, "owned_by": "k3train"}
        model["max_model_len"] = served.context
        return JSONResponse({"object": "list", "data": [model]} if name is None else model)

    async def complete(self, kind: type[bodies.Sampling], request: Request) -> Callable[..., Awaitable[None]]:
        came, service = time.monotonic(), self._ready(request)
        served = service.served

        def prepare(body: Any, given: dict[str, Any]) -> tuple[bodies.Sampling, list[Choice]]:
            if isinstance(body, bodies.Chat):
                return body, [ChatChoice(served, body, ask) for ask in jobs.chat_asks(served, body, given)]
            asks = jobs.completion_asks(served, body, sum(service.places))
            return body, [TextChoice(served, body, ask) for ask in asks]

        job = Job(served.names[0], *await self._read(request, kind, prepare))

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            self.metrics.requests.labels(await service.respond(job, came, scope, receive, send)).inc()

        return respond

    async def tokenizer_info(self, request: Request) -> Response:
        tokenizer = self._ready(request).served.tokenizer
        return JSONResponse({"eos_token": tokenizer.decode([tokenizer.eos_id])})

    async def tokenize(self, request: Request) -> Response:
        tokenizer = self._ready(request).served.tokenizer

        def work(body: bodies.Tokenize, _: Any) -> Response:
            # This is how lm-eval learns the separator's id. Its longer documents are cut only afterwards.
            is_separator = body.prompt == tokenizer.decode([tokenizer.eos_id])
            return JSONResponse(
                {"tokens": [tokenizer.eos_id] if is_separator else tokenizer.encode(body.prompt).tolist()}
            )

        return await self._read(request, bodies.Tokenize, work)

    async def detokenize(self, request: Request) -> Response:
        served = self._ready(request).served

        def work(body: bodies.Detokenize, _: Any) -> Response:
            return JSONResponse(
                {"prompt": served.tokenizer.decode(served.checked_ids(body.tokens, "tokens"))}
            )

        return await self._read(request, bodies.Detokenize, work)
