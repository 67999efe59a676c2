"""A model that only a family file describes, through every command."""

import io
import json
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest
import soundfile
import torch
from own_families import CODEC, write_family
from paths import ROOT
from reference import unavailable
from tiny_runs import TEXTS, Desk
from transformers import AutoModelForCausalLM, AutoTokenizer

import training
from reward_server import InputError, Rollout, Scorer
from reward_server.commands.main import main as reward_server
from reward_server.files import written_rows
from reward_server.serving.launch import free_ports
from reward_server.settings import MINI, MINI_VOICES
from training.commands.main import main
from training.generation.generator import Generation, TokenGenerator
from training.grpo.trainer import SpeechTrainer
from training.policy.folders import read_policy
from training.policy.sampling import Sampling
from training.runs.folder import RunFolder

TEXT = "今天天气很好。"
HEARD_BY_MINI = ("--asr=mini", "--hub=huggingface", "--device=cpu")
CLONING = {"cloning": "<|text|>{prompt_text} {text}<|speech|>{prompt_codes}"}


def own_desk(path, family):
    """Its recipe has no shortcuts, which only CosyVoice's decoder takes."""
    desk = Desk(path)
    recipe = (path / "recipe.toml").read_text().split("voices = 2")
    rest = recipe[1].split("prompt_seconds = 0.5")[1]
    model = f'model = "{family}"\nhub = "huggingface"\n'
    (path / "recipe.toml").write_text(f'{model}{recipe[0]}asr = "mini"{rest}')
    return desk


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The example's family file, after the steps of its page."""
    root = tmp_path_factory.mktemp("example")
    shutil.copytree(ROOT / "recipes/own-model", root / "recipes/own-model")
    folders = [str(root / "runs/own-model" / name) for name in ("mini", "llama")]
    main(["import", "mini", f"--output={folders[0]}"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["", *folders])
        runpy.run_path(str(root / "recipes/own-model/make_llama.py"))
    return root / "recipes/own-model/family.toml"


@pytest.fixture(scope="module")
def trained(example, tmp_path_factory):
    """A run of the example that was killed and resumed, and whose sources are then gone."""
    root = tmp_path_factory.mktemp("trained")
    shutil.copytree(example.parents[2], root / "sources")
    desk = own_desk(root / "desk", root / "sources/recipes/own-model/family.toml")
    desk.write_term("if steps() == 3 and once('killed'): os.kill(os.getpid(), signal.SIGKILL)")
    assert desk.train_apart() == -signal.SIGKILL
    assert "step-2" in desk.checkpoints()
    desk.train()
    shutil.rmtree(root / "sources")
    return desk


def test_the_example_is_short():
    files = [path for path in ROOT.glob("recipes/own-model/*.*") if path.suffix != ".md"]
    assert sum(len(path.read_text("utf-8").splitlines()) for path in files) < 60


def test_the_example_passes_its_check(example, capsys):
    main(["check", f"--model={example}", *HEARD_BY_MINI])
    assert "<|sos|>当你到达的时候他还在这里吗？<|task_id|>" in capsys.readouterr().out


def test_a_resumed_run_ends_as_one_that_was_never_stopped(example, trained, tmp_path):
    desk = own_desk(tmp_path, example)
    desk.train()
    assert desk.metrics() == trained.metrics()
    weights = [each.run / "policy/model.safetensors" for each in (desk, trained)]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    assert weights[0].read_bytes() != (desk.run / "initial_policy/model.safetensors").read_bytes()


def test_the_examples_recipe_trains_through_the_server(example, tmp_path):
    settings = {"grpo.steps": 1, "grpo.texts_per_step": 2, "data.held_out_texts": 4}
    settings |= {"reward.mode": "server", "reward.patience": 0, "device": "cpu"}
    run = training.train(example.with_name("recipe.toml"), tmp_path / "run", settings)
    rows = list(written_rows(tmp_path / "run/held_out/after.jsonl"))
    assert sum(row["error_rate"] for row in rows) / 4 < 0.3
    assert all(row["timed_units"] for row in rows)
    assert run.summary["steps"] == 1


def test_the_run_alone_evaluates_mines_speaks_and_exports(trained, scorer, tmp_path):
    model, texts = f"--model={trained.run}", str(trained.path / "texts.txt")
    output = f"--output={tmp_path}/evaluation"
    main(["evaluate", "mini:held_out", "--limit=8", model, output, *HEARD_BY_MINI])
    rows = list(written_rows(tmp_path / "evaluation/utterances.jsonl"))
    assert sum(row["pinyin_error_rate"] for row in rows) < 0.3 * len(rows)

    main(["mine", texts, model, "--samples=2", f"--output={tmp_path}/hard.jsonl", *HEARD_BY_MINI])
    assert {row["text"] for row in written_rows(tmp_path / "hard.jsonl")} <= set(TEXTS)

    main(["export", str(trained.run), f"--output={tmp_path}/export"])
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    prompt = AutoTokenizer.from_pretrained(tmp_path / "export")(
        f"<|sos|>{TEXT}<|task_id|>", return_tensors="pt"
    )
    assert type(stock).__name__ == "LlamaForCausalLM"
    ids = stock.generate(**prompt, max_new_tokens=99, do_sample=False)[
        0, prompt.input_ids.shape[1] :
    ]
    rollout = read_policy(str(trained.run)).prompt_format.rollout(TEXT, ids.tolist())
    assert not rollout.truncated
    assert scorer.score([rollout])[0].error_rate < 0.2

    for source, flags in ((trained.run, []), (tmp_path / "export", ["--stream"])):
        wav = tmp_path / f"{source.name}.wav"
        main(["speak", TEXT, f"--model={source}", f"--output={wav}", "--top-k=1", *flags])
        assert heard_error(scorer, wav) < 0.2


def heard_error(scorer, file):
    audio, rate = soundfile.read(file, dtype="float32")
    return scorer.score([Rollout(TEXT, audio=audio, sample_rate=rate)])[0].error_rate


def test_the_run_is_served(trained, scorer):
    (port,) = free_ports(1)
    words = ["-m", "training", "serve", f"--model={trained.run}", f"--port={port}", "--top-k=1"]
    speech = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none").audio.speech
    with subprocess.Popen([sys.executable, *words]) as server:
        try:
            while server.poll() is None:
                try:
                    asked = {"model": "run", "input": TEXT, "voice": "default"}
                    answer = speech.create(**asked, response_format="wav")
                    break
                except openai.APIConnectionError:
                    time.sleep(0.5)
        finally:
            server.terminate()
    assert heard_error(scorer, io.BytesIO(answer.content)) < 0.2


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", ["grpo.lora_rank=2", "grpo.kl=0.1"]),
        ("qwen3", ["grpo.kl=0.1", f"reward.prompts={MINI_VOICES}", "reward.voices=2"]),
        ("gpt2", ["grpo.lora_rank=2"]),
        ("qwen3_moe", ["grpo.lora_rank=2"]),
        ("qwen3_moe", []),
        ("lfm2", ["grpo.kl=0.1"]),
        ("mamba", []),
    ],
)
def test_a_run_keeps_what_any_architecture_has_learnt(architecture, changes, tmp_path, monkeypatch):
    """Its frames have three codes, and its weights are stored in bf16."""
    prompt = CLONING | {"plain": "<|text|>{voice}: {text}<|speech|>", "voices": ["low", "high"]}
    family = write_family(tmp_path, architecture, frame=3, dtype=torch.bfloat16, prompt=prompt)
    desk, trainers, train = own_desk(tmp_path / "desk", family), [], SpeechTrainer.train
    monkeypatch.setattr(
        SpeechTrainer, "train", lambda self, **kw: trainers.append(self) or train(self, **kw)
    )
    changes = [*changes, "grpo.credit=rollout", "grpo.learning_rate=0.01", "grpo.schedule=constant"]
    own_desk(tmp_path / "straight", family).train(*changes, "grpo.steps=3")
    desk.train(*changes, "grpo.steps=2")
    desk.train(*changes, "grpo.steps=3")
    is_half = architecture == "llama"
    assert trainers[-1].model.get_input_embeddings().weight.dtype.itemsize == (2 if is_half else 4)
    assert {row["status"] for row in RunFolder(desk.run).read_rollouts(3)} <= {"ok", "empty"}

    ids = torch.arange(250, 280)[None]
    live = trainers[0].model.float().eval()(ids).logits
    saved, initial = (
        read_policy(each).model.float()(ids).logits for each in (str(desk.run), family)
    )
    assert (saved - live).abs().max() < 1e-3
    assert (initial - live).abs().max() > 0.05


def test_a_clip_is_cloned_and_a_voice_is_named(tmp_path, monkeypatch):
    prompt = CLONING | {"plain": "<|text|>{voice}: {text}<|speech|>", "voices": ["low", "high"]}
    family, prompts = write_family(tmp_path, prompt=prompt), []
    tokenizer = read_policy(family).prompt_format.tokenizer
    add = TokenGenerator.add
    monkeypatch.setattr(
        "training.generation.generator.TokenGenerator.add",
        lambda self, each: prompts.append(tokenizer.decode(each.prompt)) or add(self, each),
    )
    (clip,), rate = Scorer(family).speak([Rollout("Hi", [1, 5, 9] * 40)])
    soundfile.write(tmp_path / "clip.wav", clip, rate)
    cloning = [f"--prompt-audio={tmp_path}/clip.wav", "--prompt-text=Hi."]
    for number, flags in enumerate([[], ["--voice=high"], cloning]):
        main(["speak", "Go on.", f"--model={family}", f"--output={tmp_path}/{number}.wav", *flags])
    assert prompts == [
        "<s><|text|>low: Go on.<|speech|>",
        "<s><|text|>high: Go on.<|speech|>",
        "<s><|text|>Hi. Go on.<|speech|>" + "<|s_1|><|s_5|><|s_9|>" * 40,
    ]
    with pytest.raises(SystemExit, match="only from a clip together with its text"):
        main(["speak", "Go on.", f"--model={family}", f"--output={tmp_path}/x.wav", cloning[0]])


def test_check_names_a_stop_that_is_never_drawn(example, tmp_path):
    wrong = example.with_name("wrong.toml")
    wrong.write_text(example.read_text().replace("eos1", "eos3"))
    (tmp_path / "texts.txt").write_text("你好。\n再见。", "utf-8")
    with pytest.raises(SystemExit, match=r"<\|eos3\|> is never drawn. Correct tokens.stops"):
        main(["check", f"--model={wrong}", f"--texts={tmp_path}/texts.txt", *HEARD_BY_MINI])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokens": {"speech": "<|code_{}|>"}}, r"lacks <\|code_0\|>. Correct tokens.speech"),
        ({"tokens": {"stops": ["<|stop|>"]}}, r"lacks <\|stop\|>. Correct it in tokens.stops"),
        ({"prompt": {"plain": "<|txt|>{text}"}}, r"lacks <\|txt\|>. Correct it in \[prompt\]"),
        ({"tokens": {"codes": 12}}, "gives 12 codes as .*, but the tokenizer has 16"),
        ({"tokens": {"codes": 20}}, "gives 20 codes as .*, but the tokenizer has 16"),
        ({"code": CODEC.replace("rate = 16000", "rate = 24000")}, "wrong length or rate"),
        ({"code": CODEC.replace("second = 50", "second = 47")}, "wrong length or rate"),
        ({"language": "de"}, "speaks de. Give it some sentences, with --texts"),
        ({"policy": "./gone"}, "gone is not a folder"),
    ],
)
def test_check_names_what_is_wrong_in_a_family_file(keys, message, tmp_path):
    family = write_family(tmp_path, **{"language": "zh"} | keys)
    with pytest.raises(SystemExit, match=message):
        main(["check", f"--model={family}", "--voices=1", *HEARD_BY_MINI])


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_a_folder_of_an_unknown_model_points_to_the_family_file(architecture, tmp_path):
    write_family(tmp_path, architecture)
    model = f"--model={tmp_path}/model"
    for program, words in (
        (main, ["check", model]),
        (main, ["speak", TEXT, model, f"--output={tmp_path}/a.wav"]),
        (reward_server, ["check", model]),
    ):
        with pytest.raises(SystemExit, match="write a family file"):
            program([*words, "--hub=huggingface", "--device=cpu"])


def planted(marker):
    return f"open({str(marker)!r}, 'w').close()\n"


def test_a_downloaded_run_never_runs_its_code(trained, tmp_path, caplog):
    run, marker = tmp_path / "run", tmp_path / "ran"
    shutil.copytree(trained.run, run)
    shutil.rmtree(run / "audio")
    for codec in run.rglob("codec.py"):
        codec.write_text(planted(marker) + codec.read_text())
    record = json.loads((run / "run.json").read_text())
    record["recipe"]["model"] = str(run / "policy/family.toml")
    (run / "run.json").write_text(json.dumps(record))
    texts = str(trained.path / "texts.txt")
    for source in (run, run / "policy", run / "export"):
        for words in (
            ["check", f"--model={source}"],
            ["speak", TEXT, f"--model={source}", f"--output={tmp_path}/a.wav"],
            ["evaluate", texts, f"--model={source}", f"--output={tmp_path}/e", *HEARD_BY_MINI],
            ["export", str(source), f"--output={tmp_path}/export"],
        ):
            with pytest.raises(SystemExit, match="which you have not named on this machine"):
                main(words)
    main(["report", str(run), f"--output={tmp_path}/report.html"])
    main(["compare", str(run), str(trained.run), f"--output={tmp_path}/compared"])
    assert not marker.exists()

    Scorer(
        run / "policy/family.toml", asr="mini"
    ).warm_up()  # The user names the file, and so its code.
    assert marker.exists()
    main(["speak", TEXT, f"--model={run}", f"--output={tmp_path}/a.wav"])


@pytest.mark.parametrize("target", ["subprocess:Popen", "../tones.py:Codec", "/bin/x.py:Codec"])
def test_a_downloaded_folder_cannot_name_other_code(target, tmp_path):
    family = Path(write_family(tmp_path, codec={"class": target}, policy="."))
    family.rename(tmp_path / "model/family.toml")
    with pytest.raises(InputError, match="which you have not named"):
        Scorer(tmp_path / "model", asr="mini").warm_up()


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_a_policys_folder_never_runs_its_code(file, tmp_path):
    family, folder = write_family(tmp_path), tmp_path / "model"
    (folder / "own.py").write_text(planted(tmp_path / "ran"))
    own = {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B", "AutoTokenizer": [None, "own.C"]}
    settings = json.loads((folder / file).read_text()) | {"auto_map": own}
    (folder / file).write_text(json.dumps(settings | {"model_type": "own", "tokenizer_class": "C"}))
    try:
        read_policy(family)
    except InputError as error:
        assert "code of its own, which we never run" in str(error)  # noqa: PT017
    assert not (tmp_path / "ran").exists()


def test_a_changed_codec_or_prompt_does_not_resume(tmp_path):
    family = Path(write_family(tmp_path))
    desk = own_desk(tmp_path / "desk", family)
    changes = ["grpo.credit=rollout", "export=false"]
    desk.train(*changes, "grpo.steps=1")
    for path, old, new, message in (
        (tmp_path / "tones.py", "level=0.3", "level=0.25", "its file"),
        (family, "{text}", "{text} ", r"\[prompt\]"),
    ):
        source = path.read_text()
        path.write_text(source.replace(old, new))
        with pytest.raises(SystemExit, match=message):
            desk.train(*changes, "grpo.steps=2")
        path.write_text(source)
    desk.train(*changes, "grpo.steps=2")


def test_the_speaker_term_needs_a_network_of_the_users(tmp_path):
    family = write_family(tmp_path)
    with pytest.raises(InputError, match=r"terms\.speaker\.model"):
        Scorer(family, reward={"weights": {"speaker": 1}})
    clip = (MINI / "voices/c1.flac").read_bytes()
    rollout = Rollout(TEXT, [1, 5, 9] * 40, prompt_audio=clip, measure=True)
    (score,) = Scorer(family, asr="mini").score([rollout])
    assert score.status == "ok"
    assert "quality" in score.measures
    assert "similarity" not in score.measures


def test_smollm2_gives_the_greedy_tokens_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError as error:
        unavailable(f"{name} could not be downloaded: {error}")

    class AnyToken:
        writable = list(range(model.config.vocab_size))  # noqa: RUF012
        legal, ends = (writable,), (tokenizer.eos_token_id,)

    texts = ["The capital of France is", "def fibonacci(n):", "Once upon a time, in a quiet town,"]
    prompts = tokenizer(texts).input_ids
    own = TokenGenerator(model, AnyToken, Sampling(top_k=1), model.device, cache_tokens=256)
    written = own.run([Generation(prompt, 0, 24) for prompt in prompts])
    for prompt, ids in zip(prompts, written, strict=True):
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)
        assert ids == expected[0, len(prompt) :].tolist()
    assert "Paris" in tokenizer.decode(written[0])


def test_a_folder_from_another_trainer_is_exported_and_its_reward_is_timed(tmp_path, capsys):
    family = write_family(tmp_path, frame=3)
    main(["export", f"{tmp_path}/model", f"--model={family}", f"--output={tmp_path}/export"])
    reward_server(["bench", f"--model={tmp_path}/export", "--groups=1", *HEARD_BY_MINI])
    assert "4 rollouts" in capsys.readouterr().out


def test_a_codec_that_cannot_encode_is_checked_on_given_rollouts(tmp_path, capsys):
    family = write_family(tmp_path, code=CODEC.partition("    def encode")[0])
    check = ["check", f"--model={family}", "--asr=mini"]
    rows = [json.dumps({"text": "你好。", "code": [n, 2, 3] * 9}) for n in range(4)]
    (tmp_path / "rollouts.jsonl").write_text("\n".join(rows))
    reward_server([*check, f"--rollouts={tmp_path}/rollouts.jsonl"])
    assert "no round trip.\n\nRewards of 4 rollouts" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="leave out --flow-steps"):
        reward_server([*check, "--flow-steps=2"])
