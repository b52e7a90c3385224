"""The bodies of the routes. Those for weights have SGLang's names and defaults."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

MAX_CHOICES = 256

Port = Annotated[int, Field(ge=1, le=65535)]


class InitGroup(BaseModel):
    master_address: str
    master_port: Port
    rank_offset: int = Field(ge=1)
    world_size: int = Field(ge=2, le=2**16)
    group_name: str = Field("weight_update_group", min_length=1)
    backend: Literal["nccl", "gloo"] = "nccl"
    relay_masters: list[tuple[str, Port]] = []  # ours: one for each of the trainer's tensor-parallel ranks


class DestroyGroup(BaseModel):
    group_name: str = "weight_update_group"


class Begin(DestroyGroup):
    """Ours may list all that is to come."""

    names: list[str] = []
    dtypes: list[str] = []
    shapes: list[list[int]] = []


class Update(Begin):
    names: list[str] = Field(min_length=1)
    weight_version: str | None = None
    load_format: Literal["flattened_bucket"] | None = None
    directly: bool = False  # ours


class FromDisk(BaseModel):
    model_path: str
    weight_version: str | None = None


class Chat(BaseModel):
    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str = ""
    tools: list[dict[str, Any]] | None = None
    n: int | None = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(1.0, ge=0, le=100)
    top_p: float | None = Field(1.0, gt=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: str | Annotated[list[str], Field(max_length=16)] | None = None
    logprobs: bool | None = False
    top_logprobs: int | None = Field(0, ge=0, le=20)
    chat_template_kwargs: dict[str, Any] | None = None
    # These would change the reply, so they are refused rather than ignored.
    stream: Literal[False] | None = None
    frequency_penalty: float | None = Field(0, ge=0, le=0)
    presence_penalty: float | None = Field(0, ge=0, le=0)
    logit_bias: None = None
    response_format: None = None
