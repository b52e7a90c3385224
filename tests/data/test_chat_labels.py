"""The mask lies on what the assistant wrote, and on nothing else."""

import copy
import json
import random
import re

import pytest
import torch

from isograd.data import BadSample
from isograd.data.chat import encode_rollouts
from tests.chats import SPECIAL, said, tokenizer_of
from tests.samples import WORDS

TOOLS = [{"type": "function", "function": {"name": "find", "description": "Look up.", "parameters": {}}}]
AWKWARD = ["é", "日本", "🙂", "\n", "  ", "assistant\n", "user", "[INST]", " [/INST]", "{{ x }}", "\\", '"']


def conversation(name, dice):
    def text(markers=()):
        return "".join(dice.choices([*(f" {w}" for w in WORDS), *AWKWARD, *markers], k=dice.randint(1, 8))) + "."

    uses_tools = name in ("qwen2_5", "qwen3", "llama3_1") and dice.random() < 0.6
    messages = [{"role": "system", "content": text()}] * dice.randrange(2)
    for _ in range(dice.randint(1, 3)):
        messages.append({"role": "user", "content": text(SPECIAL[name] * 2)})
        for _ in range(dice.randrange(3) * uses_tools):
            count = 1 if name == "llama3_1" else dice.randint(1, 3)
            calls = [{"type": "function", "function": {"name": "find", "arguments": {"q": text()}}}] * count
            messages.append({"role": "assistant", "content": dice.choice([None, "I look."]), "tool_calls": calls})
            messages += [{"role": "tool", "content": text(SPECIAL[name] * 2)} for _ in calls]
        reasoning = f"<think>\n{dice.choice(WORDS)}\n</think>\n\nSo" if name == "qwen3" and dice.random() < 0.6 else ""
        messages.append({"role": "assistant", "content": reasoning + text()})
    return {"messages": messages + said("ignored") * dice.randrange(2), "tools": TOOLS if uses_tools else None}


def written(name, message):
    """What a model of each family writes for a turn, by its documented format."""
    text = message["content"] or ""
    arguments = [json.dumps(c["function"]["arguments"], ensure_ascii=False) for c in message.get("tool_calls", ())]
    if name == "llama3_1":
        return (f'{{"name": "find", "parameters": {arguments[0]}}}' if arguments else text.strip()) + "<|eot_id|>"
    if name == "gemma3":
        return f"{text.strip()}<end_of_turn>"
    if name == "mistral":
        return f" {text}</s>"
    calls = [f'<tool_call>\n{{"name": "find", "arguments": {one}}}\n</tool_call>' for one in arguments]
    text = "\n".join(filter(None, [text, *calls]))
    if name == "qwen3" and not text.startswith("<think>"):
        text = "<think>\n\n</think>\n\n" + text.lstrip("\n")
    return f"{text}<|im_end|>"


def turns_in(batch, tokenizer):
    """For each run of the mask: its record, the ids before it, and its text."""
    labels, turns = batch["labels"], []
    for record, ids, mask, targets in zip(
        labels["records"], batch["input_ids"], labels["assistant_mask"], labels["target_ids"], strict=True
    ):
        assert torch.equal(targets[mask], ids.roll(-1)[mask])
        assert (targets[~mask] == -100).all()
        for run in re.finditer("1+", "".join(map(str, mask.int().tolist()))):
            turns.append((record, ids[: run.start() + 1], tokenizer.decode(targets[run.start() : run.end()])))
    return turns


@pytest.mark.parametrize("name", SPECIAL)
def test_the_masked_tokens_are_each_turn_in_the_context_it_was_sampled_from(name):
    tokenizer, dice = tokenizer_of(name), random.Random(name)
    records = [conversation(name, dice) for _ in range(30)]
    untouched = copy.deepcopy(records)
    batch = encode_rollouts(records, tokenizer, max_length=9999, pad_to_multiple_of=64)
    assert records == untouched
    assert (tokenizer.pad_token, tokenizer.padding_side, batch["input_ids"].shape[1] % 64) == (None, "left", 0)

    def prompt(record, turn, change=lambda text: text):
        before = [m | {"content": change(m["content"] or "")} for m in record["messages"][:turn]]
        return tokenizer.apply_chat_template(before, record["tools"], add_generation_prompt=True, tokenize=False)

    expected = [
        (number, turn, message)
        for number, record in enumerate(records)
        for turn, message in enumerate(record["messages"])
        if message["role"] == "assistant"
    ]
    marker, special = "|".join(map(re.escape, SPECIAL[name])), torch.tensor(tokenizer.all_special_ids)
    for (number, turn, message), (record, context, text) in zip(expected, turns_in(batch, tokenizer), strict=True):
        assert (record, text) == (number, written(name, message))
        assert tokenizer.decode(context) == prompt(records[number], turn)
        defused = prompt(records[number], turn, lambda text: re.sub(marker, "x", text))
        assert torch.isin(context, special).sum() == len(re.findall(marker, defused)), "a user's marker stays text"


def encode(records, name="qwen2_5", **options):
    return encode_rollouts(records, tokenizer_of(name), **{"max_length": 999} | options)


def test_a_record_is_one_row_with_the_tokenizers_own_ids_unless_its_template_drops_reasoning():
    messages = said("a cat", "<think>\nred\n</think>\n\nthe dog", "a boat", "<think>\nblue\n</think>\n\nthe tree")
    for name in ("qwen2_5", "smollm2", "gemma3", "mistral"):
        own = tokenizer_of(name).apply_chat_template(messages)["input_ids"]
        assert encode([{"messages": messages}], name)["input_ids"].tolist() == [own]
    assert encode([{"messages": messages}], "qwen3")["labels"]["records"] == [0, 0]


def test_values_lie_on_the_listed_turns_alone_and_shift_with_the_targets():
    record = {"messages": said("a", "red", "b", "blue cat", "c", "dog"), "step": 7, "reward": 0.5}
    record |= {"advantages": {"3": 2.0, 5: 0.0}, "created_at_step": {"3": 6}, "scores": {"3": 0.25}}
    batch, unshifted = encode([record]), encode([record], shift_labels=False)
    labels = batch["labels"]
    assert [text for _, _, text in turns_in(batch, tokenizer_of("qwen2_5"))] == ["blue cat<|im_end|>", "dog<|im_end|>"]
    assert labels["advantage_mask"][labels["assistant_mask"]].tolist() == [2, 2, 2, 0, 0]
    assert labels["create_step_mask"][labels["assistant_mask"]].tolist() == [6, 6, 6, 7, 7]
    assert labels["advantage_mask"].sum() == 6
    assert [labels[key] for key in ("scores", "advantages", "rewards", "steps")] == [
        [[0.25, None]],
        [[2, 0]],
        [0.5],
        [7],
    ]
    for key in ("target_ids", "assistant_mask", "advantage_mask", "create_step_mask"):
        assert torch.equal(unshifted["labels"][key].roll(-1, 1), labels[key])


def test_a_missing_advantage_is_the_score_or_reward_less_its_tasks_mean():
    worths = [{"reward": 1}, {"reward": 0}, {"reward": 9, "scores": {"1": 2}}, {"reward": 5, "task_id": "other"}]
    records = [{"messages": said("a", "b"), "task_id": "t"} | worth for worth in worths]
    assert encode(records)["labels"]["advantages"] == [[0], [-1], [1], [0]]


@pytest.mark.parametrize("name", ["qwen3", "mistral"])
def test_truncation_keeps_a_prefix_of_each_turn_and_is_counted(name):
    record = {"record_id": "r", "messages": said("a cat", "the red dog", "a boat", "under the tree")}
    whole = [(len(context), text) for _, context, text in turns_in(encode([record], name), tokenizer_of(name))]
    for limit in range(whole[0][0] + 1, 90):
        batch = encode([record], name, max_length=limit)
        kept = [(len(context), text) for _, context, text in turns_in(batch, tokenizer_of(name))]
        assert batch["input_ids"].shape[1] <= limit
        assert [start for start, _ in kept] == [start for start, _ in whole if start < limit]
        assert all(full.startswith(text) for (_, text), (_, full) in zip(kept, whole, strict=False))
        assert batch["labels"]["truncated"] == [0] * (kept != whole)
    with pytest.warns(UserWarning, match="'r' has nothing to train"):
        labels = encode([record], name, max_length=whole[0][0])["labels"]
    assert (labels["untrained"], labels["assistant_mask"].any()) == ([0], False)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"messages": [{"role": "robot", "content": "a"}, *said("a", "b")]}, "unknown role 'robot'"),
        ({"messages": said([{"type": "audio"}], "b")}, "unknown part type 'audio'"),
        ({"messages": said("a")}, "no assistant message"),
        ({"messages": said([{"type": "image", "image": "a.png"}], "b")}, "which this model does not take"),
        ({"advantages": {"0": 1}}, "names message 0, whose role is 'user'"),
        ({"advantages": {"7": 1}}, "the messages are 0 to 1"),
        ({"advantages": {"1": float("nan")}}, r"advantages\[1\] is NaN"),
        ({"reward": "high"}, "must be a finite number"),
        ({"logprobs": {"1": {"content": [{"token": "b", "logprob": 0.5}]}}}, "at most 0"),
        ({"tools": [json.loads('{"a":' * 70 + "1" + "}" * 70)]}, "nested over 64"),
    ],
)
def test_a_bad_record_is_named_with_its_fault(change, reason):
    with pytest.raises(BadSample, match=f"record 'r1': .*{reason}"):
        encode([{"record_id": "r1", "messages": said("a", "b")} | change])
