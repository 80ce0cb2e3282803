"""The status page. Its files hold no data and need no key; all that it shows comes with one."""

import socket
from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import FastAPI, Response

from twinserve.v1.worker_pb2 import TierLoad
from twinserve_common.telemetry.worker_metrics import pool_usage
from twinserve_gateway.core import Core
from twinserve_gateway.rest.replies import Json
from twinserve_gateway.rest.responses import json_response
from twinserve_gateway.worker_link import Worker, state_name

_FOLDER = files("twinserve_gateway") / "page"
_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": (file, media_type)
    for file in _FOLDER.iterdir()
    if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}
PAGE_PATHS = frozenset(_FILES)
_HEADERS = {
    # Trusted types make the browser refuse to parse any string as markup.
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def add_status_routes(app: FastAPI, core: Core) -> None:
    for path, (file, media_type) in _FILES.items():
        app.get(path, include_in_schema=False)(_sender(file.read_bytes(), media_type))

    @app.get("/status", include_in_schema=False)
    async def status() -> Response:
        return json_response(_status(core))


def _sender(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def send() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send


def _status(core: Core) -> Json:
    """From what the gateway already knows, so that open pages cost the workers nothing."""
    monitor, tokenizer = core.monitor, core.tokenizer
    problem = "draining" if core.admission.is_draining else core.pool.shortage()
    return {
        "model": core.model_name,
        "gateway": socket.gethostname(),
        "problem": None if core.is_ready else problem,
        "has_tokenizer": tokenizer is not None,
        "can_chat": tokenizer is not None and tokenizer.chat_template is not None,
        "open": len(monitor.open),
        "queued": core.admission.queued,
        "failovers": sum(monitor.totals.failovers.values()),
        "history": list(monitor.history.seconds),
        "workers": [_entry(worker, tier) for worker in core.pool for tier in worker.tiers.values()],
    }


def _entry(worker: Worker, tier: TierLoad) -> Json:
    description = worker.description
    pages, slots = pool_usage(description, tier)
    totals = description.prefill_totals
    return {
        "id": worker.id,
        "address": worker.address,
        "role": tier.role,
        "state": state_name(description) if worker.answers else "silent",
        "running": tier.running,
        "waiting": tier.waiting,
        "queued_tokens": tier.queued_tokens,
        "preemptions": tier.preemptions,
        "page_usage": pages,
        "slot_usage": slots,
        "queried_tokens": totals.queried_tokens,
        "cached_tokens": totals.cached_tokens,
        "handoff_bytes": totals.handoff_bytes,
        "counts_experts": description.HasField("expert_load_imbalance"),
    }
