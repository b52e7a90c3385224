"""One rank of a worker. Rank 0 also listens."""

import contextlib
import dataclasses
import gc
import socket
import threading
from functools import partial
from typing import Any

import torch
import uvicorn

from isograd.comm import is_main
from isograd.comm.agreeing import on_main
from isograd.config.schema import Config
from isograd.config.serving import ServeConfig
from isograd.errors import IsogradError
from isograd.launch.process import Process
from isograd.models.choosing import agree_on_blueprint
from isograd.models.language_model import LanguageBlueprint
from isograd.models.loading import load_weights, without_weights
from isograd.models.plans import language_shape, plan_of
from isograd.parallel.layout import build_layout
from isograd.parallel.storage import allocate
from isograd.parallel.tensor import split_tensors
from isograd.sync.worker.chat import Completions
from isograd.sync.worker.engine import Engine
from isograd.sync.worker.receiving import Receiver
from isograd.sync.worker.routes import build_app


def serve(own: ServeConfig, config: Config, process: Process) -> None:
    """Until a signal ends it. Collective."""
    sockets, device = list[socket.socket](), torch.device(process.device)
    on_main(lambda: sockets.append(_listen(own.host, own.port)))
    blueprint = agree_on_blueprint(config, None, None)
    assert isinstance(blueprint, LanguageBlueprint)
    dtype = own.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    model = _model(dataclasses.replace(blueprint, dtype=getattr(torch, dtype)), config, device)
    if own.has_weights:
        load_weights(model, own.folder, device=device)
    ends: Any = getattr(blueprint.generation, "eos_token_id", None)
    completions = Completions(
        blueprint.processor, blueprint.max_length, set(ends if isinstance(ends, list) else [ends])
    )
    receiver = Receiver(model, own.has_weights, own.timeout_s)
    engine = Engine(model, receiver, completions.ends, completions.vocabulary, own.timeout_s)
    if is_main():
        app = build_app(engine, completions, own, {"dtype": dtype, "device": device.type})
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", proxy_headers=False)
        )
        threading.Thread(target=partial(server.run, sockets), daemon=True).start()
        host = f"[{own.host}]" if ":" in own.host else own.host
        print(f"Serving {own.folder} at http://{host}:{sockets[0].getsockname()[1]}", flush=True)
    gc.freeze()  # or a collection would walk the model and its tokenizer in the middle of a sync
    engine.run()


def _model(blueprint: LanguageBlueprint, config: Config, device: torch.device) -> Any:
    model = without_weights(blueprint.build).eval().requires_grad_(False)
    if hasattr(text := model.config.get_text_config(), "output_router_logits"):
        text.output_router_logits = False
    layout = build_layout(config, device, language_shape(model))
    if layout.tensor is not None:
        split_tensors(plan_of(model.get_decoder(), layout).tensor_styles, layout.tensor)
    allocate(model, device)
    return model


def _listen(host: str, port: int) -> socket.socket:
    try:
        server = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except OSError as error:
        raise IsogradError(f"The worker cannot listen on {host}:{port}: {error.strerror}.") from error
    with contextlib.suppress(OSError):  # or each reply would wait for an acknowledgement
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server
