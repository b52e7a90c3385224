"""The worker's HTTP interface."""

import asyncio
import uuid
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from isograd.config.serving import ServeConfig
from isograd.errors import IsogradError
from isograd.models.weight_files import find_weight_files
from isograd.sync.worker.chat import Completions
from isograd.sync.worker.engine import Engine, Unavailable
from isograd.sync.worker.guard import Guard, refusal
from isograd.sync.worker.requests import Begin, Chat, DestroyGroup, FromDisk, InitGroup, Update


def build_app(engine: Engine, completions: Completions, config: ServeConfig, facts: dict[str, Any]) -> Any:
    app = FastAPI(openapi_url=None)
    facts = facts | {"model_path": config.folder, "tp_size": config.tp, "isograd_instance": uuid.uuid4().hex}

    async def done(job: str, body: Any = None) -> dict[str, Any]:
        await asyncio.wrap_future(engine.order(job, body))
        return {"success": True, "message": "Done."}

    @app.exception_handler(IsogradError)
    async def refuse(request: Request, error: IsogradError) -> JSONResponse:
        return refusal(503 if isinstance(error, Unavailable) else 400, str(error).encode(errors="replace").decode())

    @app.exception_handler(RequestValidationError)
    async def refuse_body(request: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        return refusal(400, f"{'.'.join(map(str, first['loc']))!a:.200}: {first['msg']}.")

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok"}

    @app.get("/server_info")
    @app.get("/get_server_info")
    @app.get("/model_info")
    @app.get("/get_model_info")
    async def info() -> Any:
        return facts | {"weight_version": None if engine.receiver.missing else engine.receiver.version}

    @app.get("/weight_digests")
    async def digests() -> Any:
        by_name, received = await asyncio.wrap_future(engine.order("digests"))
        return {"sha256": by_name, "bytes_received": received}

    @app.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [{"id": config.folder, "object": "model", "created": 0, "owned_by": "user"}]}

    @app.post("/v1/chat/completions")
    async def chat(request: Chat) -> JSONResponse:
        replies, version = await asyncio.wrap_future(engine.reply_to(prompt := completions.prompt(request)))
        return JSONResponse(completions.response(request, prompt, replies, version))

    @app.post("/init_weights_update_group")
    async def init_group(request: InitGroup) -> Any:
        return await done("init_group", request.model_dump())

    @app.post("/destroy_weights_update_group")
    async def destroy_group(request: DestroyGroup) -> Any:
        return await done("destroy_group", request.model_dump())

    @app.post("/begin_weight_update")
    async def begin(request: Begin) -> Any:
        return await done("begin", request.model_dump())

    @app.post("/update_weights_from_distributed")
    async def update(request: Update) -> Any:
        return await done("update", request.model_dump())

    @app.post("/end_weight_update")
    async def end() -> Any:
        return await done("end")

    @app.post("/update_weights_from_disk")
    async def from_disk(request: FromDisk) -> Any:
        body = {"files": _allowed_files(request.model_path, config), "source": request.model_path}
        return await done("load", body | {"version": request.weight_version}) | {"num_paused_requests": 0}

    @app.post("/pause_generation")
    async def pause() -> Any:
        await done("pause", True)
        return {"message": "Generation is paused.", "status": "ok"}

    @app.post("/continue_generation")
    async def resume() -> Any:
        await done("pause", False)
        return {"message": "Generation goes on.", "status": "ok"}

    return Guard(app, config.api_key, int(config.max_request_mb * 2**20))


def _allowed_files(path: str, config: ServeConfig) -> list[str]:
    def require_allowed(file: Path) -> Path:
        if not any(file.resolve().is_relative_to(Path(root).resolve()) for root in config.allowed_folders):
            raise IsogradError(f"{path:.300} leads outside the folders that --allow-folder names.")
        return file

    try:
        if not require_allowed(Path(path)).is_dir():
            raise IsogradError(f"{path:.300} is not a folder.")
        files = [require_allowed(file) for file in find_weight_files(path)]
    except (OSError, ValueError, RuntimeError) as error:
        raise IsogradError("model_path is no valid path.") from error
    if any(file.suffix != ".safetensors" for file in files):
        raise IsogradError(f"{path} has pickled weights. Only safetensors are loaded on request.")
    return [str(file) for file in files]
