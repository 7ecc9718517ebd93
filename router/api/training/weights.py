"""The routes that describe a model to a trainer, and take its new weights."""

from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter
from pydantic import BaseModel, Field, model_validator
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....configs.api import Many
from ....workers.common.protocol.control import TensorInfo, TransferGroup
from ....workers.common.protocol.errors import InvalidRequest
from ....workers.common.protocol.worker_info import WorkerInfo
from ...frontend.model import GeneratingModel
from ...frontend.options.validation import Strict, shown
from ..admin.models import check_update_folder
from ..context import context_of
from ..openapi import documented
from ..server.body import read_body, read_optional_body
from ..server.responses import json_response
from .control import controls_of
from .operations import Control, control_of

router = APIRouter()

WORLD_SIZE = 1  # One worker receives a trainer's tensors, and the others read its files.

VersionName = Annotated[
    Annotated[str, Field(min_length=1, max_length=256)] | int | None,
    Field(description="Outputs name the new weights by this. The default is their digest."),
]


class InitInfo(Strict):
    master_address: str = Field(min_length=1, max_length=256)
    master_port: int = Field(ge=1, le=65535)
    rank_offset: Literal[1] = Field(1, description="The trainer is rank 0.")
    world_size: Literal[2] = Field(2, description="The trainer, and `/get_world_size` more.")
    packed: bool = False
    packed_buffer_size_bytes: int = Field(2**30, ge=1, lt=2**63)
    packed_num_buffers: Any = Field(None, description="This has no effect.")
    backend: Literal["nccl", "gloo"] | None = Field(None, description="By default, the config's.")


class InitBody(Strict):
    init_info: InitInfo


class UpdateInfo(Strict):
    names: Many[str]
    dtype_names: Many[str]
    shapes: Many[Many[Annotated[int, Field(ge=1, lt=2**31)]]]

    @model_validator(mode="after")
    def _has_equal_lengths(self) -> Self:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("update_info needs as many dtype_names and shapes as names.")
        return self


class UpdateBody(Strict):
    weight_dir: str | None = Field(
        None, max_length=4096, description="A checkpoint's folder, which every worker can read."
    )
    weight_version: VersionName = None
    update_info: UpdateInfo | None = Field(None, description="The tensors that are being sent.")


class FinishBody(Strict):
    weight_version: VersionName = None


class Done(BaseModel):
    message: str
    weight_version: str | None = None
    model_version: str | None = None


@router.get("/server_info")
async def server_info(http: HttpRequest) -> Response:
    """Describe a model, in the parts of vLLM's config that trainers read."""
    model, control = await _model_of(http, "config_format")
    settings = control.model
    worker_info = await model.generator.worker_info()
    dtype = worker_info.identity.dtype.partition(",")[0]
    lora = {"max_lora_rank": settings.lora.max_rank, "max_loras": settings.lora.max_resident}
    config = {
        "model_config": {
            "model": settings.model,
            "served_model_name": model.name,
            "dtype": dtype,
            "max_model_len": worker_info.capacity.context_tokens,
            "quantization": settings.quantization,
            "logprobs_mode": settings.requests.logprobs_mode,
            "max_logprobs": settings.requests.bounds.logprobs,
            "return_sampling_mask": settings.requests.return_sampling_mask,
            "enable_sleep_mode": True,
        },
        "cache_config": {
            "block_size": settings.block_size,
            "enable_prefix_caching": settings.requests.prefix_caching,
        },
        "scheduler_config": {"max_num_seqs": worker_info.capacity.sequences},
        # vLLM's data parallel engines each need an adapter loaded. Our workers share one table.
        "parallel_config": {
            "tensor_parallel_size": settings.tensor_parallel_size,
            "pipeline_parallel_size": settings.pipeline_parallel_size,
            "data_parallel_size": 1,
        },
        "lora_config": lora if settings.lora.enabled else None,
        "weight_transfer_config": {"backend": _backend(control, worker_info)},
    }
    return json_response({"vllm_config": config})


@router.get("/get_world_size")
async def get_world_size(http: HttpRequest) -> Response:
    """Return how many processes join a trainer's group."""
    controls_of(http, "include_dp")
    return json_response({"world_size": WORLD_SIZE})


@router.get("/weight_info")
async def weight_info(http: HttpRequest) -> Response:
    """Return the version of the weights that new requests use."""
    model, _ = await _model_of(http)
    return json_response(await _versions(model))


@router.post("/init_weight_transfer_engine", **documented(InitBody, Done))
async def init_weight_transfer_engine(http: HttpRequest) -> Response:
    """Join a trainer's group. The trainer must join it while this request waits."""
    info = (await read_body(http, InitBody)).init_info
    model, control = await _model_of(http)
    group = TransferGroup(
        info.backend or _backend(control, await model.generator.worker_info()),
        info.master_address,
        info.master_port,
        info.rank_offset,
        info.world_size,
        info.packed,
        info.packed_buffer_size_bytes,
    )
    if group.backend == "nccl" and (await model.generator.worker_info()).backend != "cuda":
        raise InvalidRequest("NCCL needs a GPU, and this model runs on the CPU; use gloo.")
    await control.join_trainer(group)
    return json_response({"message": "Weight transfer initialized"})


@router.post("/start_weight_update")
async def start_weight_update(http: HttpRequest) -> Response:
    """Begin an update by tensors, and drop any that was not finished."""
    _, control = await _model_of(http)
    await control.start_transfer()
    return json_response({"message": "Weight update started"})


@router.post("/update_weights", **documented(UpdateBody, Done))
async def update_weights(http: HttpRequest) -> Response:
    """Move every worker to the weights in a folder, or receive some tensors of an update."""
    body = await read_body(http, UpdateBody)
    model, control = await _model_of(http)
    if (info := body.update_info) and body.weight_dir is None and body.weight_version is None:
        described = zip(info.names, info.dtype_names, map(tuple, info.shapes), strict=True)
        await control.receive_tensors([TensorInfo(*each) for each in described])
        return json_response({"message": "Weights received"})
    if info or body.weight_dir is None:
        raise InvalidRequest(
            "Give either weight_dir, with any weight_version, or update_info.", "weight_dir"
        )
    if not PurePath(body.weight_dir).is_absolute():
        message = f"weight_dir is {shown(body.weight_dir)}, but it must be an absolute path."
        raise InvalidRequest(message, "weight_dir")
    check_update_folder(http, body.weight_dir)
    if len(controls_of(http)) > 1:
        raise InvalidRequest("This server has several models; add ?model=NAME.", "model")
    await control.update_weights(body.weight_dir, _name(body.weight_version))
    return json_response({"message": "Weights updated"} | await _versions(model))


@router.post("/finish_weight_update", **documented(FinishBody, Done, body_required=False))
async def finish_weight_update(http: HttpRequest) -> Response:
    """Move every worker to the tensors that were received. The others keep their values."""
    body = await read_optional_body(http, FinishBody)
    model, control = await _model_of(http)
    await control.finish_transfer(_name(body.weight_version))
    return json_response({"message": "Weight update finished"} | await _versions(model))


async def _model_of(http: HttpRequest, *parameters: str) -> tuple[GeneratingModel, Control]:
    """Return the model that the URL names, or else the first, which is woken if it is on demand."""
    name = controls_of(http, *parameters)[0].model.name
    model = await context_of(http).generating_model(name)
    return model, control_of(model)


async def _versions(model: GeneratingModel) -> dict[str, Any]:
    worker_info = await model.generator.worker_info()
    model_version = worker_info.version and worker_info.version.id
    return {"weight_version": worker_info.weight_version, "model_version": model_version}


def _backend(control: Control, worker_info: WorkerInfo) -> Literal["nccl", "gloo"]:
    backend = control.model.weight_updates.backend
    if backend == "auto":
        return "nccl" if worker_info.backend == "cuda" else "gloo"
    return backend


def _name(weight_version: str | int | None) -> str:
    return "" if weight_version is None else str(weight_version)
