"""One small CLIP, as open_clip and as transformers describe it, and JPEG tar shards to train it on."""

import io
import json
import random
import tarfile
from pathlib import Path

import cv2
import numpy as np
import transformers
from open_clip.tokenizer import SimpleTokenizer

WIDTH, LAYERS, HEADS, SIDE, PATCH = 256, 6, 4, 224, 32
SHARDS, SAMPLES_PER_SHARD = 8, 256
WORDS = "a the red small old dog cat boat tree house river street under near with two green morning light people"


def write_models(folder: Path) -> None:
    own = SimpleTokenizer()
    vocabulary = {
        token.replace("<start_of_text>", "<|startoftext|>").replace("<end_of_text>", "<|endoftext|>"): n
        for token, n in own.encoder.items()
    }
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=list(own.bpe_ranks), model_max_length=77)
    tower = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    tower |= {"intermediate_size": 4 * WIDTH, "hidden_act": "gelu"}
    vision = tower | {"image_size": SIDE, "patch_size": PATCH}
    config = transformers.CLIPConfig(text_config=tower, vision_config=vision, projection_dim=WIDTH)
    transformers.CLIPModel(config).save_pretrained(folder / "ours")
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(folder / "ours")
    shape = {"layers": LAYERS, "width": WIDTH}
    model = {"embed_dim": WIDTH, "vision_cfg": shape | {"image_size": SIDE, "patch_size": PATCH}}
    model["text_cfg"] = shape | {"context_length": 77, "vocab_size": len(vocabulary), "heads": HEADS}
    (folder / "theirs").mkdir()
    (folder / "theirs/open_clip_config.json").write_text(json.dumps({"model_cfg": model}))


def write_shards(folder: Path, least_words: int, most_words: int) -> str:
    """Returns their pattern. The pictures are 320 x 256, and smooth with some grain, as photographs are."""
    folder.mkdir()
    dice, noise = random.Random(0), np.random.default_rng(0)
    grain = noise.integers(0, 24, (256, 320, 3), dtype=np.uint8)
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number in range(SAMPLES_PER_SHARD):
                picture = cv2.resize(noise.integers(0, 230, (8, 10, 3), dtype=np.uint8), (320, 256)) + grain
                caption = " ".join(dice.choices(WORDS.split(), k=dice.randint(least_words, most_words)))
                for suffix, content in (("jpg", cv2.imencode(".jpg", picture)[1].tobytes()), ("txt", caption.encode())):
                    member = tarfile.TarInfo(f"{shard}-{number}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return f"{folder}/{{0..{SHARDS - 1}}}.tar"


def our_overrides(folder: Path, shards: str, batch: int, ranks: int) -> list[str]:
    data = [f"data.path='{shards}'", f"data.cache_dir={folder}/cache", f"model.path={folder}/ours"]
    return ["+experiment=clip", *data, f"train.batch_size={batch}", "train.steps=9999", f"cluster.nproc={ranks}"]
