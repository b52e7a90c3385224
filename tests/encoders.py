"""Tiny pretrained models of every kind, as their own libraries save them, and text pairs to train them on."""

import json
import random
import shutil

import pytest
import torch
import transformers as hf

from tests.samples import WORDS, build_task, export

SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "same", "caption", "find", "text", ":"]


def text_overrides(pairs, model):
    options = ["train.batch_size=13", "train.micro_batch_size=null", "optim.warmup_steps=0", "data.workers=0"]
    return ["+experiment=embed", f"data.path={pairs}", f"model.path={model}", *options]


@pytest.fixture(scope="session")
def text_pairs(tmp_path_factory):
    """With no to three negatives, few labels, and texts that repeat within and across roles."""
    dice = random.Random(0)
    texts = [" ".join(dice.choices(WORDS, k=dice.randint(1, 12))) for _ in range(40)]
    texts[::4] = [f"[SEP] {text}" for text in texts[::4]]
    rows = [dice.sample(texts, 2 + number % 4) for number in range(30)]
    records = [{"anchor": a, "positive": p, "negative": rest, "label": dice.randrange(6)} for a, p, *rest in rows]
    (file := tmp_path_factory.mktemp("texts") / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return file


@pytest.fixture(scope="session")
def encoders(table, tmp_path_factory):
    """A folder with a subfolder for each."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    root = tmp_path_factory.mktemp("encoders")
    torch.manual_seed(0)
    tokenizer = hf.BertTokenizer(vocab={token: n for n, token in enumerate(VOCABULARY)}, model_max_length=32)
    text = SHAPE | {"vocab_size": len(tokenizer), "max_position_embeddings": 32, "initializer_range": 0.3}
    vision = SHAPE | {"image_size": 16, "patch_size": 8, "initializer_range": 0.3}
    processor = hf.ViTImageProcessor(size={"height": 16, "width": 16})
    resnet = hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 12], depths=[1, 1]))
    resnet.save_pretrained(root / "new_resnet"), processor.save_pretrained(root / "new_resnet")
    for _ in range(20):  # gives it statistics
        resnet(torch.randn(8, 3, 16, 16))
    t5 = hf.T5Config(vocab_size=len(tokenizer), d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
    for name, model in {
        "bert": hf.BertModel(hf.BertConfig(**text)),
        "masked_lm": hf.BertForMaskedLM(hf.BertConfig(**text)),
        "llama": hf.LlamaForCausalLM(hf.LlamaConfig(**text)),
        "t5": hf.T5ForConditionalGeneration(t5),
        "fnet": hf.FNetModel(hf.FNetConfig(**text)),
        "vit": hf.ViTForImageClassification(hf.ViTConfig(**vision)),
        "dinov2": hf.Dinov2Model(hf.Dinov2Config(**vision)),
        "resnet": resnet,
    }.items():
        model.save_pretrained(root / name)
        (processor if model.main_input_name == "pixel_values" else tokenizer).save_pretrained(root / name)
    (root / "llama/chat_template.jinja").write_text("find {{ messages[0].content }}")  # not for exports to apply
    hf.MobileViTImageProcessor().save_pretrained(shutil.copytree(root / "vit", root / "bgr"))
    layers = [
        modules.Transformer(str(root / "bert"), max_seq_length=10),
        modules.Pooling(16, "mean", include_prompt=False),
    ]
    prompts = {"query": "find text: ", "document": "text: "}
    sentence = SentenceTransformer(modules=[*layers, modules.Dense(16, 12)], prompts=prompts, device="cpu")
    sentence.save(str(root / "sentence"), create_model_card=False)
    export(build_task(table, "model.arch.family=siglip"), root / "siglip")
    return root
