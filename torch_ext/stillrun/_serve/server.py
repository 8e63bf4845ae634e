"""Puts a bundle behind the routes of its kind, and listens."""

import ipaddress
import signal
import socket
import time

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from stillrun._generate import Generator
from stillrun._serve.bundle import Bundle
from stillrun._serve.encoder import Encoder
from stillrun._serve.encoding_routes import EncodingRoutes
from stillrun._serve.gate import Gate, Handler, Policy
from stillrun._serve.generation_routes import GenerationRoutes
from stillrun._serve.metrics import Metrics
from stillrun._serve.prompts import Prompts
from stillrun._serve.texts import Texts


def application(bundle: Bundle, policy: Policy) -> Gate:
    manifest, metrics = bundle.manifest, Metrics()
    card = {"id": manifest.name, "object": "model", "created": int(time.time()), "owned_by": "stillrun"}

    def fixed(content: object) -> Handler:
        async def handler(_: Request) -> Response:
            return JSONResponse(content)

        return handler

    async def report(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    posts: dict[str, Handler]
    if isinstance(bundle.model, Generator):
        prompts = Prompts(manifest, bundle.tokenizer, bundle.model.context)
        generation = GenerationRoutes(manifest.name, bundle.model, prompts, metrics, policy.max_requests)
        posts = {"/v1/chat/completions": generation.chat, "/v1/completions": generation.complete}
    else:
        encoding = EncodingRoutes(manifest.name, Encoder(bundle.model, Texts(manifest, bundle.tokenizer)), metrics)
        posts = {"/v1/embeddings": encoding.embed} if manifest.kind == "embedder" else {"/rerank": encoding.rerank}
    gets = {
        "/v1/models": fixed({"object": "list", "data": [card]}),
        f"/v1/models/{manifest.name}": fixed(card),
        "/health": fixed({"status": "ok"}),
        "/metrics": report,
    }
    routes = {(method, path): x for method, own in (("POST", posts), ("GET", gets)) for path, x in own.items()}
    return Gate(routes, policy, metrics)


def bind(host: str, port: int, may_be_public: bool) -> socket.socket:
    """It refuses connections until `run`, but a port that is taken shows before the model has loaded."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise ValueError(
                f"stillrun: others can reach {host}. Set STILLRUN_API_KEY or give --api-key, or else --no-api-key"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"stillrun: cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def run(bundle: Bundle, listener: socket.socket, api_key: str | None, max_requests: int) -> None:
    """Returns after SIGTERM, once the running requests have ended."""
    host, port = listener.getsockname()[:2]
    gate = application(bundle, Policy(ipaddress.ip_address(host).is_loopback, api_key, max_requests))
    config = uvicorn.Config(
        gate, lifespan="off", ws="none", log_level="warning", proxy_headers=False, interface="asgi3"
    )
    server = uvicorn.Server(config)
    signal.signal(signal.SIGTERM, server.handle_exit)  # Afterwards uvicorn raises the signal again.
    listener.listen(config.backlog)
    print(f"Serving {bundle.manifest.name} at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    server.run([listener])
