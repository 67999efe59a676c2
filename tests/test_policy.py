import pytest
import torch
from reference import manifest, vectors, weights
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from reward_server import InputError
from reward_server.settings import MINI
from training.policy.native import from_native, import_policy
from training.policy.sampling import sample_rollouts, to_rollout
from training.policy.tokenizer import first_speech_id, prompt_for

FIRST = 300  # within the tiny text table, as the real first speech id is within Qwen's


@pytest.fixture(scope="module")
def mini(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy") / "mini"
    import_policy(MINI / "cosyvoice2", folder)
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
    texts = [rollout.text for rollout in readings[:8]]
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
