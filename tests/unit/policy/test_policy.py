import json
from pathlib import Path

import pytest
import torch
from reference import assert_same, manifest, vectors, weights
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from reward_server import InputError
from reward_server.families.catalog import FAMILIES
from reward_server.families.cosyvoice import START, TASK
from reward_server.families.prompt import Prompt
from reward_server.settings import MINI
from training.commands.main import main
from training.policy.cosyvoice.native import (
    LAYOUTS,
    expected_tensors,
    from_native,
    native_leftovers,
    to_native,
)
from training.policy.folders import prompt_format_of, read_policy
from training.policy.policy import LEFTOVERS_FILE
from training.policy.prompt_format import Conditioning
from training.policy.styles import Style

FIRST = 300  # within the tiny text table, as the real first speech id is within Qwen's


@pytest.fixture(scope="module")
def mini(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy") / "mini"
    main(["import", "mini", f"--output={folder}"])
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def tiny_backbone():
    return Qwen2Config(**manifest("cosyvoice2_llm_tiny")["config"]["backbone"])


both = pytest.mark.parametrize("family", LAYOUTS)


@both
def test_the_imported_model_gives_upstreams_log_probabilities(family):
    name, layout = f"{family}_llm_tiny", LAYOUTS[family]
    ref = {key.partition(".")[2] or key: value for key, value in vectors(name).items()}
    model = from_native(weights(name), tiny_backbone(), FIRST, layout, "tiny")
    start, task = (FIRST + FAMILIES[family].vocabulary.id_of(marker) for marker in (START, TASK))
    ids = [start, *ref["text_ids"].tolist(), task, *(ref["speech_tokens"] + FIRST).tolist()]
    with torch.no_grad():
        log_probs = model(torch.tensor([ids])).logits[0, -12:].log_softmax(1)
    assert (log_probs[:, FIRST : FIRST + layout.speech_rows] - ref["log_probs"]).abs().max() < 1e-4
    assert log_probs[:, :FIRST].max() < -9000
    assert log_probs.isfinite().all()


def test_import_is_strict():
    native = weights("cosyvoice2_llm_tiny")
    del native["llm_decoder.bias"]
    with pytest.raises(InputError, match=r"missing \(llm_decoder.bias"):
        from_native(native, tiny_backbone(), FIRST, LAYOUTS["cosyvoice2"], "tiny")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@both
def test_export_returns_every_tensor_bit_for_bit(family, dtype):
    native = {key: tensor.to(dtype) for key, tensor in weights(f"{family}_llm_tiny").items()}
    layout, kept = LAYOUTS[family], native_leftovers(native, FIRST)
    state = from_native(native, tiny_backbone(), FIRST, layout, "tiny").state_dict()
    assert_same(to_native(state, FIRST, layout, kept), native)
    state["lm_head.weight"][FIRST] += 1e-5  # an update that bfloat16 would round away
    trained = to_native(state, FIRST, layout, kept)
    assert trained["llm_decoder.weight"][0].equal(state["lm_head.weight"][FIRST])


@both
def test_the_real_size_manifest_is_what_import_expects(family):
    real = manifest(f"{family}_llm")
    expected = expected_tensors(Qwen2Config(**real["config"]["backbone"]), LAYOUTS[family])
    shapes = {key: entry["shape"] for key, entry in real["tensors"].items()}
    assert {key: list(tensor.shape) for key, tensor in expected.items()} == shapes


@pytest.mark.parametrize("family", ["cosyvoice2", "cosyvoice3", "spark"])
def test_import_then_export_gives_the_released_folder_back(family, small, tmp_path):
    released, out = MINI / family if family == "cosyvoice2" else small(family), tmp_path / "out"
    main(["import", str(released), f"--output={tmp_path}/policy"])
    main(["export", f"{tmp_path}/policy", f"--output={out}"])
    assert {p.relative_to(out) for p in out.rglob("*")} == {
        p.relative_to(released) for p in released.rglob("*")
    } | {Path("README.md"), *[Path("config.json")] * (family == "cosyvoice3")}
    if family == "spark":
        assert_same(*(load_file(folder / "LLM/model.safetensors") for folder in (out, released)))
    else:
        assert_same(*(torch.load(f / "llm.pt", weights_only=True) for f in (out, released)))
    with pytest.raises(SystemExit, match="already holds files"):
        main(["export", f"{tmp_path}/policy", f"--output={out}"])


def test_a_policy_is_not_exported_into_another_family(small, tmp_path):
    with pytest.raises(InputError, match="writes cosyvoice3's tokens, but mini"):
        read_policy(f"{small('cosyvoice3')}/llm.pt").export(tmp_path / "out", "mini", "auto")


@pytest.mark.parametrize("with_bias", [True, False], ids=["converted", "trained by verl"])
def test_a_folder_from_upstreams_converter_is_masked_and_its_losses_told(
    mini, tmp_path, caplog, with_bias
):
    folder, first = tmp_path / "theirs", prompt_format_of(mini[1]).first_speech_id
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
    first = prompt_format_of(tokenizer).first_speech_id
    chat = [{"role": "user", "content": "你好"}, {"role": "assistant", "content": "<|s_7|>"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<|sos|>你好<|task_id|><|s_7|>"
    ids = tokenizer.encode("<|endoftext|><|endofprompt|>[mn]<|s_6560|><|eos1|><|sos|><|task_id|>")
    # With Qwen's vocabulary these are 151643, 151646 and 151662, and speech starts at 151663.
    assert [id_ - first for id_ in ids] == [-20, -17, -1, 6560, 6561, 6564, 6565]
    assert model.generation_config.eos_token_id == [first + 6561, first + 6562, first + 6563]
    assert tokenizer.decode([first + 7], skip_special_tokens=True) == "<|s_7|>"


VOICE = Prompt(torch.tensor([4, 5]), torch.zeros(0), torch.tensor([6]))
SYSTEM = "<|sos|>You are a helpful assistant."


def test_cosyvoice3s_tokenizer_and_prompts(small):
    prompt_format = read_policy(str(small("cosyvoice3"))).prompt_format
    ids = prompt_format.tokenizer.encode(
        "<|endofprompt|><|endofsystem|>[AA][a][ǜ]<|sos|><|s_6760|>"
    )
    # With Qwen's vocabulary speech starts at 151924, and the first of these is 151646.
    assert [id_ - prompt_format.first_speech_id for id_ in ids] == [
        -278,
        -261,
        -260,
        -176,
        -1,
        6561,
        6760,
    ]
    plain = f"{SYSTEM}<|endofprompt|>好<|task_id|>"
    chat = [{"role": "user", "content": "好"}]
    assert prompt_format.tokenizer.apply_chat_template(chat, tokenize=False) == plain
    assert prompt_format.prompt("好", Conditioning(VOICE)) == plain
    cloning = f"{SYSTEM} 快点<|endofprompt|>早。好<|task_id|><|s_4|><|s_5|>"
    assert prompt_format.prompt("快点<|endofprompt|>好", Conditioning(VOICE, "早。")) == cloning
    assert (
        prompt_format.prompt("好", Conditioning(VOICE, f"{SYSTEM[7:]} 快点<|endofprompt|>早。"))
        == cloning
    )
    assert prompt_format.vocabulary.audible([7, *[1, 2] * 4, 7, 1]) == [7, 1, 2, 1, 2, 1, 7, 1]


def test_sparks_prompts(small):
    prompt_format = read_policy(str(small("spark"))).prompt_format
    voice = "<|end_content|><|start_global_token|><|bicodec_global_6|><|end_global_token|>"
    assert (
        prompt_format.prompt("好", Conditioning(VOICE)) == f"<|task_tts|><|start_content|>好{voice}"
    )
    assert prompt_format.prompt("好", Conditioning(VOICE, "早。")) == (
        f"<|task_tts|><|start_content|>早。好{voice}"
        "<|start_semantic_token|><|bicodec_semantic_4|><|bicodec_semantic_5|>"
    )
    assert prompt_format.prompt("好", Conditioning(style=Style.parse("male,low,very_high"))) == (
        "<|task_controllable_tts|><|start_content|>好<|end_content|><|start_style_label|>"
        "<|gender_1|><|pitch_label_1|><|speed_label_4|><|end_style_label|>"
    )


@pytest.mark.parametrize(
    ("family", "completion", "tokens", "truncated"),
    [
        ("mini", "<|s_5|><|eos2|><|endoftext|><|s_1|>", [5], False),
        ("mini", "<|s_5|><|s_6|>", [5, 6], True),
        ("mini", "<|s_5|>a<|eos1|>", [5, 6564], False),
        ("cosyvoice3", "<|s_5|><|eos1|>", [5], False),
        ("cosyvoice3", "<|s_5|><|s_6600|><|s_6|>", [5], False),
        (
            "spark",
            "<|bicodec_global_1|><|pitch_value_7|><|bicodec_semantic_5|><|im_end|>",
            [8193, 12290, 5],
            False,
        ),
    ],
)
def test_a_completions_ids_become_a_rollout(small, family, completion, tokens, truncated):
    prompt_format = read_policy(family if family == "mini" else str(small(family))).prompt_format
    rollout = prompt_format.rollout("好", prompt_format.tokenizer.encode(completion))
    assert (rollout.tokens, rollout.truncated) == (tokens, truncated)


def test_a_cosyvoice3_policy_that_learnt_a_bias_is_refused_and_not_changed(small, tmp_path):
    policy = read_policy(str(small("cosyvoice3")))
    bias = policy.model.lm_head.bias.data[policy.prompt_format.first_speech_id :]
    bias[0] = 0.001
    policy.save(tmp_path / "negligible")
    read_policy(str(tmp_path / "negligible"))
    bias[0] = 0.5
    policy.save(tmp_path / "learnt")
    with pytest.raises(InputError, match="has learnt a bias"):
        read_policy(str(tmp_path / "learnt"))
