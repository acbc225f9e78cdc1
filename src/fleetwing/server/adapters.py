"""vLLM's routes that load and unload an adapter while the server runs."""

from functools import partial

from fastapi import FastAPI, Request, Response

from fleetwing.api.adapters import LoRARequest
from fleetwing.server.bodies import Body, Receiver, decode
from fleetwing.server.errors import HttpError
from fleetwing.server.exchange import encode
from fleetwing.server.service import Service

_LONGEST_NAME = 200


class Unload(Body, kw_only=True):
    lora_name: str
    lora_int_id: int | None = None  # A label, as in LoRARequest.


class Load(Unload, kw_only=True):
    lora_path: str
    load_inplace: bool = False  # Replace an adapter of the same name.


def add_adapter_routes(app: FastAPI, service: Service, receiver: Receiver) -> None:
    def check_name(body: Load) -> None:
        name = body.lora_name
        if not 0 < len(name) <= _LONGEST_NAME:
            raise HttpError(
                400, f"lora_name must have 1 to {_LONGEST_NAME} characters.", "lora_name"
            )
        if name == service.model or (name in service.adapters and not body.load_inplace):
            raise HttpError(400, f"The name {name!r} is taken.", "lora_name")

    @app.post("/v1/load_lora_adapter", summary="Start to serve an adapter")
    async def load(request: Request) -> Response:
        body = decode(await receiver.receive(request), Load)
        check_name(body)
        if not body.lora_path:
            raise HttpError(400, "lora_path is empty.", "lora_path")
        wanted = LoRARequest(body.lora_name, 0, body.lora_path)
        intake, trial = await service.off_loop(partial(service.library.open, wanted), slow=True)
        if trial is not None:
            with service.submit(trial) as ticket:
                await ticket.news()
            service.library.accept(wanted, intake, trial)
        check_name(body)  # Another call may have taken it meanwhile.
        service.adapters[body.lora_name] = intake
        return _done(body.lora_name, "loaded")

    @app.post("/v1/unload_lora_adapter", summary="Stop serving an adapter")
    async def unload(request: Request) -> Response:
        name = decode(await receiver.receive(request), Unload).lora_name
        if service.adapters.pop(name, None) is None:
            message = f"There is no adapter {name[:_LONGEST_NAME]!r}."
            raise HttpError(404, message, "lora_name", "model_not_found")
        return _done(name, "unloaded")


def _done(name: str, status: str) -> Response:
    return Response(encode({"id": name, "status": status}), media_type="application/json")
