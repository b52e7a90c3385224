"""A language model on one stage of a pipeline, or on one part of each row. Its own forward pass still runs."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import AttentionInterface

from isograd.errors import ConfigError
from isograd.parallel.context import causal_attention
from isograd.parallel.layout import Layout

_ATTENTION = "isograd_context"


class Stage:
    """Making it removes from `model` all that other stages hold."""

    def __init__(self, model: Any, layout: Layout, splits_rows: bool) -> None:
        self._model, self._decoder = model, model.get_decoder()
        decoder, count = self._decoder, len(self._decoder.layers)
        # The first stage has the embedding and the vision tower, and so is the last to get a spare layer.
        sizes = [count // layout.pp + ((stage - 1) % layout.pp < count % layout.pp) for stage in range(layout.pp)]
        self._starts = list(itertools.accumulate(sizes, initial=0))
        self._start, self._stop = self._starts[layout.stage : layout.stage + 2]
        self._is_last = layout.is_last_stage
        self._width = decoder.config.hidden_size
        self._vision_depth = len(getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", ()))
        self._splits_rows = splits_rows
        tied = model.get_output_embeddings().weight is decoder.embed_tokens.weight
        self.shares_embedding = tied and layout.pp > 1 and (layout.stage == 0 or self._is_last)

        for number in (*range(self._start), *range(self._stop, count)):
            decoder.layers[number] = _Elsewhere(decoder.layers[number])
        if layout.stage > 0:
            if decoder is not model.base_model:
                model.base_model.visual = None
            if not self.shares_embedding:
                decoder.embed_tokens = None
        if not self._is_last:
            decoder.norm = nn.Identity()
            model.set_output_embeddings(None)
        if splits_rows:
            AttentionInterface.register(_ATTENTION, _attention)
            decoder.config._attn_implementation = _ATTENTION

    def received_shape(self, stage: int, rows: int, length: int) -> tuple[int, ...]:
        """The states, and what Qwen3-VL's vision tower adds to them after each of the layers still to come."""
        return 1 + max(0, self._vision_depth - self._starts[stage]), rows, length, self._width

    def run(
        self,
        inputs: Mapping[str, Tensor],
        received: Tensor | None,
        group: ProcessGroup | None,
        own_head: bool,
        options: dict[str, Any],
    ) -> tuple[Any, Tensor | None]:
        """The decoder's output, or with `own_head` the whole model's; and what goes to the next stage."""
        states, *additions = self._embed(inputs) if received is None else received
        options = options | {"position_ids": inputs["position_ids"]}
        if self._splits_rows:
            options["context_group"] = group
        own = additions[: self._stop - self._start]
        if own and not own_head:
            everywhere = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
            planes = [torch.zeros_like(states)] * self._start + own
            options |= {"visual_pos_masks": everywhere, "deepstack_visual_embeds": [p.flatten(0, 1) for p in planes]}
        if received is not None:  # past whatever the model does to its embeddings
            self._decoder.layers[self._start - 1].states = states
        output = (self._model if own_head and self._is_last else self._decoder)(inputs_embeds=states, **options)
        if self._is_last:
            return output, None
        later = self.received_shape(self._starts.index(self._stop), 0, 0)[0] - 1
        return output, torch.stack([output[0], *(additions[len(own) :] or [torch.zeros_like(states)] * later)])

    def _embed(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        states = self._decoder.embed_tokens(inputs["input_ids"])
        if "pixel_values" not in inputs:
            return [states]
        seen = self._model.base_model.get_image_features(inputs["pixel_values"], inputs["grids"], return_dict=True)
        features = [
            torch.cat(of_frames)[inputs["features"]] for of_frames in (seen.pooler_output, *seen.deepstack_features)
        ]
        bases = [states, *[torch.zeros_like(states)] * self._vision_depth]
        where = inputs["is_visual"][..., None]
        return [base.masked_scatter(where, values.to(base.dtype)) for base, values in zip(bases, features, strict=True)]


class _Elsewhere(nn.Module):
    """Stands for a layer of another stage. It passes on its input, or the `states` that it has been given."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(layer).items() if isinstance(value, str | int)})
        self.states: Tensor | None = None

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        states, self.states = self.states, None
        return hidden_states if states is None else states


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    if "context_group" not in options or any(options.get(name) is not None for name in ("softcap", "s_aux")):
        raise ConfigError(
            "parallelism.cp", "This model's attention has no context-parallel plan. Set cp and max_cp to 1."
        )
    window = options.get("sliding_window", getattr(module, "sliding_window", None))
    scaling = {"scale": options.get("scaling"), "dropout_p": options.get("dropout", 0.0)}
    return causal_attention(query, key, value, options["context_group"], window, **scaling), None
