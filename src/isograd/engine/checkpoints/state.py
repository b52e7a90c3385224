"""A model and its optimiser as tensors under layout-free names, and a little JSON."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from isograd.comm import gather_objects
from isograd.engine.checkpoints.tensor_files import TensorFiles
from isograd.errors import ConfigError
from isograd.models.weight_files import Stored
from isograd.parallel.storage import named_tensors

_SET_BY_US = ("params", "param_names", "lr")


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {f"model/{name}": tensor.detach() for name, tensor in named_tensors(model).items()}


class OptimizerState:
    """Make it before the first step. torch's `load_state_dict` would tie the state to the order of the groups."""

    def __init__(
        self, optimizer: Optimizer, parameters: Mapping[str, nn.Parameter], stages: ProcessGroup | None = None
    ) -> None:
        self._stages = stages
        self._optimizer = optimizer
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._as_built = [copy.deepcopy(_settings(group)) for group in optimizer.param_groups]

    def split(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Collective."""
        tensors: dict[str, Tensor] = {}
        plain: dict[str, dict[str, Any]] = {}
        for parameter, name in self._names.items():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                if not isinstance(value, Tensor):
                    plain.setdefault(name, {})[key] = value
                elif isinstance(value, DTensor) or not isinstance(parameter, DTensor) or value.ndim == 0:
                    tensors[f"optimizer/{name}/{key}"] = _settled(value)
                else:
                    raise self._refusal(f"{key} of {name} belongs to one rank's shard")
        # Some optimisers keep running values among a group's settings.
        groups = [
            {"parameters": [self._names[parameter] for parameter in group["params"]], "values": changed}
            for group, built in zip(self._optimizer.param_groups, self._as_built, strict=True)
            if (changed := {key: v for key, v in _settings(group).items() if key not in built or built[key] != v})
        ]
        if self._stages is not None:
            by_stage = gather_objects((plain, groups), self._stages)
            plain = {name: state for own, _ in by_stage for name, state in own.items()}
            groups = [group for _, own in by_stage for group in own]
        try:
            return tensors, json.loads(json.dumps({"state": plain, "groups": groups}))
        except (TypeError, ValueError) as error:
            raise self._refusal(str(error)) from error

    def restore(self, files: TensorFiles, plain: Mapping[str, Any]) -> None:
        stored: dict[str, dict[str, Stored]] = {}
        for path, entry in files.contents.items():
            if path.startswith("optimizer/"):
                _, name, key = path.split("/", 2)
                stored.setdefault(name, {})[key] = entry
        tensors: dict[str, Tensor] = {}
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                name = self._names[parameter]
                state = {key: _room_for(key, entry, parameter, group) for key, entry in stored.get(name, {}).items()}
                tensors |= {f"optimizer/{name}/{key}": tensor for key, tensor in state.items()}
                if state := state | plain["state"].get(name, {}):
                    self._optimizer.state[parameter] = state
            for saved in plain["groups"]:
                if self._names[group["params"][0]] in saved["parameters"]:
                    group.update(saved["values"])
        files.read_into(tensors)

    def _refusal(self, reason: str) -> ConfigError:
        name = type(self._optimizer).__name__
        return ConfigError("optim._target_", f"The state of {name} cannot be saved in a checkpoint: {reason}.")


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _SET_BY_US}


def _settled(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
        return tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
    return tensor


def _room_for(key: str, entry: Stored, parameter: Tensor, group: Mapping[str, Any]) -> Tensor:
    if key == "step":  # where torch's optimisers want it
        device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
        return torch.empty(entry.shape, dtype=entry.dtype, device=device)
    if entry.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=entry.dtype)
    tensor = torch.empty(entry.shape, dtype=entry.dtype, device=parameter.device)
    return (
        DTensor.from_local(tensor, parameter.device_mesh) if isinstance(parameter, DTensor) and entry.shape else tensor
    )
