import base64
import http.server
import threading
from functools import partial

import PIL.Image
import pytest
import torch
import transformers as hf

from isograd.data import BadSample
from isograd.data.chat import encode_rollouts
from tests.chats import said


@pytest.fixture(scope="module")
def processor(chat_models):
    return hf.AutoProcessor.from_pretrained(chat_models / "qwen3_vl")


@pytest.fixture
def encode(processor, media):
    def encode(*parts, **options):
        records = [{"messages": said([part, {"type": "text", "text": "<|image_pad|>?"}], "a cat")} for part in parts]
        return encode_rollouts(records, processor, **{"max_length": 999, "root": media} | options)

    return encode


@pytest.mark.parametrize("model", ["qwen3_vl", "minicpm"])
def test_a_batch_gives_the_loss_of_the_models_own_processor_and_forward_pass(chat_models, media, model):
    processor = hf.AutoProcessor.from_pretrained(chat_models / model)
    network = hf.AutoModelForImageTextToText.from_pretrained(chat_models / model)
    shown = [[], ["0.png"], ["3.png", "1.png"], *[["2.avi"], ["2.png", "0.avi"]] * (model == "qwen3_vl")]
    records, expected = [], []
    for names in shown:
        kinds = {name: "image" if name.endswith("png") else "video" for name in names}
        parts = [{"type": kind, kind: str(media / name)} for name, kind in kinds.items()]
        records.append({"messages": said([*parts, {"type": "text", "text": "what?"}], "a cat")})
        options = {"images": [PIL.Image.open(media / name) for name in names if kinds[name] == "image"] or None}
        for video in (name for name in names if kinds[name] == "video"):
            sampler = processor.video_processor.sample_frames
            frames, metadata = hf.video_utils.load_video(
                str(media / video), backend="opencv", sample_indices_fn=sampler
            )
            options |= {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False}
        text = processor.apply_chat_template(records[-1]["messages"], tokenize=False)
        inputs = processor(text=[text], return_tensors="pt", **options)
        labels = torch.full_like(inputs["input_ids"], -100)
        labels[0, -7:-1] = inputs["input_ids"][0, -7:-1]  # five letters and the end of the turn
        expected.append(network(**inputs, labels=labels).loss)

    batch = encode_rollouts(records, processor, max_length=999, pad_to_multiple_of=8)
    targets = batch.pop("labels")["target_ids"]
    losses = torch.nn.functional.cross_entropy(network(**batch).logits.transpose(1, 2), targets, reduction="none")
    torch.testing.assert_close(losses.sum(1) / 6, torch.stack(expected), rtol=0, atol=2e-6)


def test_positions_are_those_that_the_model_computes(chat_models, encode):
    batch = encode({"type": "video", "video": "2.avi"}, {"type": "image", "image": "0.png"})
    model = hf.AutoModel.from_pretrained(chat_models / "qwen3_vl")
    own, real = model.get_rope_index(**batch)[0], batch["attention_mask"].bool()
    assert torch.equal(batch["position_ids"][:, real], own[:, real])


def test_every_spelling_of_a_part_gives_the_same_pixels(media, encode):
    for kind, name, key in (("image", "1.png", "pixel_values"), ("video", "1.avi", "pixel_values_videos")):
        inline = f"data:{kind}/x;base64,{base64.b64encode((media / name).read_bytes()).decode()}"
        parts = [{"type": kind, kind: place} for place in (name, inline, (media / name).as_uri())]
        parts += [{"type": f"{kind}_url", f"{kind}_url": place} for place in (name, {"url": inline})]
        first, *rest = encode(*parts)[key].chunk(len(parts))
        assert all(torch.equal(first, other) for other in rest)


def test_max_pixels_holds_for_a_part_and_overall(encode):
    parts = [{"type": "image", "image": "1.png"} | own for own in ({}, {"max_pixels": 128}, {"max_pixels": 9999})]
    assert (encode(*parts)["image_grid_thw"].prod(1) * 16).tolist() == [768, 64, 768]
    assert (encode(*parts, max_pixels=400)["image_grid_thw"].prod(1) * 16).tolist() == [256, 64, 256]
    assert encode({"type": "video", "video": "0.avi"}, max_pixels=128)["video_grid_thw"].tolist() == [[2, 2, 4]]


def test_truncation_never_cuts_an_image(processor, media):
    image = {"type": "image", "image": "0.png"}
    record = {"messages": said([image], "a", [image], "b")}
    counts = set()
    for limit in range(33, 80):
        batch = encode_rollouts([record], processor, max_length=limit, root=media)
        tokens = (batch["input_ids"] == processor.image_token_id).sum().item()
        assert tokens * 4 == len(batch["pixel_values"])
        counts.add(tokens)
    assert counts == {10, 20}


@pytest.mark.parametrize(
    ("kind", "place", "reason"),
    [
        ("image", "../elsewhere.png", "lies outside"),
        ("image", "http://127.0.0.1:1/a.png", "is a remote URL"),
        ("image", "data:image/png;base64,@@@", "is not valid base64"),
        ("image", "absent.png", "does not exist"),
        ("image", "mixed.jsonl", "is not an image"),
        ("video", "mixed.jsonl", "is no MP4"),
    ],
)
def test_a_bad_part_is_named(encode, kind, place, reason):
    with pytest.raises(BadSample, match=f"in message 0 {reason}"):
        encode({"type": kind, kind: place})


def test_a_remote_image_is_fetched_once_that_is_allowed(media, encode):
    with http.server.HTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=media)
    ) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        fetched = encode({"type": "image", "url": f"http://127.0.0.1:{web.server_port}/0.png"}, allow_remote=True)
        web.shutdown()
    assert torch.equal(fetched["pixel_values"], encode({"type": "image", "image": "0.png"})["pixel_values"])
