import json

import pytest
import torch
from reference import manifest, vectors, weights
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from reward_server import InputError
from reward_server.settings import MINI
from training.commands.main import main
from training.policy.folders import LEFTOVERS_FILE, read_policy
from training.policy.native import expected_tensors, from_native, leftovers, to_native
from training.policy.sampling import sample_rollouts, task_for, to_rollout
from training.policy.tokenizer import first_speech_id, prompt_for

FIRST = 300  # within the tiny text table, as the real first speech id is within Qwen's


@pytest.fixture(scope="module")
def mini(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy") / "mini"
    main(["import", "mini", f"--output={folder}"])
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def tiny_backbone():
    return Qwen2Config(**manifest("cosyvoice2_llm_tiny")["config"]["backbone"])


def test_the_imported_model_gives_upstreams_log_probabilities():
    ref = {
        key.partition(".")[2] or key: value for key, value in vectors("cosyvoice2_llm_tiny").items()
    }
    model = from_native(weights("cosyvoice2_llm_tiny"), tiny_backbone(), FIRST, "tiny")
    speech = (ref["speech_tokens"] + FIRST).tolist()
    ids = [FIRST + 6564, *ref["text_ids"].tolist(), FIRST + 6565, *speech]
    with torch.no_grad():
        log_probs = model(torch.tensor([ids])).logits[0, -12:].log_softmax(1)
    assert (log_probs[:, FIRST : FIRST + 6564] - ref["log_probs"]).abs().max() < 1e-4
    assert log_probs[:, :FIRST].max() < -9000
    assert log_probs.isfinite().all()


def test_import_is_strict():
    native = weights("cosyvoice2_llm_tiny")
    del native["llm_decoder.bias"]
    with pytest.raises(InputError, match=r"missing \(llm_decoder.bias"):
        from_native(native, tiny_backbone(), FIRST, "tiny")


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [k for k, t in theirs.items() if t.dtype != ours[k].dtype or not t.equal(ours[k])] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_export_returns_every_tensor_bit_for_bit(dtype):
    native = {key: tensor.to(dtype) for key, tensor in weights("cosyvoice2_llm_tiny").items()}
    state = from_native(native, tiny_backbone(), FIRST, "tiny").state_dict()
    assert_same(to_native(state, FIRST, leftovers(native, FIRST)), native)
    state["lm_head.bias"][FIRST] += 1e-5  # an update that bfloat16 would round away
    trained = to_native(state, FIRST, leftovers(native, FIRST))
    assert trained["llm_decoder.bias"][0] == state["lm_head.bias"][FIRST]


def test_the_real_size_manifest_is_what_import_expects():
    real = manifest("cosyvoice2_llm")
    expected = expected_tensors(Qwen2Config(**real["config"]["backbone"]))
    shapes = {key: entry["shape"] for key, entry in real["tensors"].items()}
    assert {key: list(tensor.shape) for key, tensor in expected.items()} == shapes


def test_import_then_export_gives_the_released_folder_back(tmp_path):
    main(["import", "mini", f"--output={tmp_path}/policy"])
    main(["export", f"{tmp_path}/policy", f"--output={tmp_path}/out"])
    released, out = MINI / "cosyvoice2", tmp_path / "out"
    assert {p.relative_to(out) for p in out.rglob("*")} == {
        p.relative_to(released) for p in released.rglob("*")
    }
    assert_same(*(torch.load(folder / "llm.pt", weights_only=True) for folder in (out, released)))
    with pytest.raises(SystemExit, match="already holds files"):
        main(["export", f"{tmp_path}/policy", f"--output={out}"])


@pytest.mark.parametrize("with_bias", [True, False], ids=["converted", "trained by verl"])
def test_a_folder_from_upstreams_converter_is_masked_and_its_losses_told(
    mini, tmp_path, caplog, with_bias
):
    folder, first = tmp_path / "theirs", first_speech_id(mini[1])
    read_policy("mini").save(folder)
    state = {key: t.bfloat16() for key, t in load_file(folder / "model.safetensors").items()}
    bias = state.pop("lm_head.bias")
    state |= {"lm_head.bias": bias.masked_fill(bias < -9000, -torch.inf)} if with_bias else {}
    save_file(state, folder / "model.safetensors")
    (folder / LEFTOVERS_FILE).unlink()
    config = json.loads((folder / "config.json").read_text())
    del config["speech_grpo"]
    config |= {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "use_bias": True}
    (folder / "config.json").write_text(json.dumps(config))

    ours = read_policy(str(folder)).model.lm_head.bias
    assert (ours[:first] == -10000).all()
    assert ours[first : first + 6564].equal(bias[first : first + 6564].float() * with_bias)
    assert "bfloat16" in caplog.text
    assert ("head's bias" in caplog.text) != with_bias


def test_the_tokenizer_has_upstreams_layout(mini):
    model, tokenizer = mini
    first = first_speech_id(tokenizer)
    chat = [{"role": "user", "content": "你好"}, {"role": "assistant", "content": "<|s_7|>"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == prompt_for("你好") + "<|s_7|>"
    ids = tokenizer.encode("<|endoftext|><|endofprompt|>[mn]<|s_6560|><|eos1|><|sos|><|task_id|>")
    # With Qwen's vocabulary these are 151643, 151646 and 151662, and speech starts at 151663.
    assert [id_ - first for id_ in ids] == [-20, -17, -1, 6560, 6561, 6564, 6565]
    assert model.generation_config.eos_token_id == [first + 6561, first + 6562, first + 6563]
    assert tokenizer.decode([first + 7], skip_special_tokens=True) == "<|s_7|>"


def test_mini_reads_unseen_sentences_and_a_seed_repeats(mini, scorer, readings):
    texts = [task_for(rollout.text) for rollout in readings[:8]]
    first, again = (sample_rollouts(*mini, texts, 0, max_new_tokens=128) for _ in range(2))
    assert first == again
    assert sum(score.error_rate for score in scorer.score(first)) / len(texts) < 0.25


@pytest.mark.parametrize(
    ("ids", "tokens", "truncated"),
    [
        ([105, 6662, 0, 0], [5], False),
        ([105, 106], [5, 6], True),
        ([105, 3, 6661], [5, 6564], False),
    ],
)
def test_a_completions_ids_become_a_rollout(ids, tokens, truncated):
    rollout = to_rollout("好", ids, first=100)
    assert (rollout.tokens, rollout.truncated) == (tokens, truncated)
