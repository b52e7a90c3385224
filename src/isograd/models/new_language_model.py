"""A chat model with random weights, shaped by `model.overrides`. Its tokens are bytes, and its template is ChatML."""

from typing import Any

import transformers
from tokenizers import pre_tokenizers

from isograd.config.schema import Config
from isograd.errors import ConfigError
from isograd.models.language_model import LanguageBlueprint, auto_class_of, language_blueprint
from isograd.models.overrides import new_config
from isograd.models.settings import require_fitting, with_dropout

_MEDIA_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def new_language_model(config: Config) -> LanguageBlueprint:
    model_config = with_dropout(new_config(config.model.overrides), config.model.dropout)
    letters = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=letters, merges=[], eos_token="<|im_end|>", chat_template=_TEMPLATE)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", *_MEDIA_TOKENS.values()]})
    require_fitting(tokenizer, text := model_config.get_text_config())
    text.bos_token_id, text.pad_token_id, text.eos_token_id = None, None, tokenizer.eos_token_id
    processor = tokenizer
    if auto_class_of(model_config) is transformers.AutoModelForImageTextToText:
        processor = _vision_processor(model_config, tokenizer)
    return language_blueprint(config, model_config, processor, None, [])


def _vision_processor(model_config: Any, tokenizer: Any) -> Any:
    if not model_config.model_type.startswith("qwen3_vl"):
        raise ConfigError("model.overrides", "Of vision-language models, only Qwen3-VL can start from random weights.")
    for name, token in _MEDIA_TOKENS.items():
        setattr(model_config, name, tokenizer.convert_tokens_to_ids(token))
    vision = model_config.vision_config
    cell = (vision.patch_size * vision.spatial_merge_size) ** 2
    options = {
        "patch_size": vision.patch_size,
        "merge_size": vision.spatial_merge_size,
        "temporal_patch_size": vision.temporal_patch_size,
        "size": {"shortest_edge": cell, "longest_edge": cell * model_config.text_config.max_position_embeddings},
    }
    images, videos = transformers.Qwen2VLImageProcessor(**options), transformers.Qwen3VLVideoProcessor(**options)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, _TEMPLATE)
