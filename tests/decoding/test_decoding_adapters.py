"""LoRA and prompt tuning against peft, with several adapters and the plain model in one batch."""

import copy

import peft
import pytest
import torch

NEW_TOKENS = 8


def configs_for(model):
    is_gpt2 = model.config.model_type == "gpt2"
    common = {"task_type": "CAUSAL_LM", "fan_in_fan_out": is_gpt2}
    some = "c_fc" if is_gpt2 else "v_proj"
    return {
        "usual": peft.LoraConfig(r=8, lora_alpha=16, **common),
        "everywhere": peft.LoraConfig(r=16, lora_alpha=4, target_modules="all-linear", use_rslora=True, **common),
        "uneven": peft.LoraConfig(
            r=3, target_modules="all-linear", rank_pattern={some: 5}, alpha_pattern={some: 2}, **common
        ),
        "one layer": peft.LoraConfig(r=4, target_modules=[some], layers_to_transform=[1], **common),
        "tuned": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5),
        "tuned longer": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=9),
    }


def adapt(model, config):
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return adapted


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_each_adapter_gives_what_peft_does(subject, tmp_path, subtests):
    torch.manual_seed(1)
    expected = {subject.name: [subject.generate(prompt, max_new_tokens=NEW_TOKENS) for prompt in subject.prompts]}
    flags = []
    for name, config in configs_for(subject.model).items():
        model = adapt(subject.model, config)
        model.save_pretrained(tmp_path / name, save_embedding_layers=False)
        flags.append(f"--adapter={name}={tmp_path / name}")
        expected[name] = [subject.generate(prompt, model, max_new_tokens=NEW_TOKENS) for prompt in subject.prompts]
        assert not torch.allclose(expected[name][0].logits[0], expected[subject.name][0].logits[0], atol=0.01), name

    # Twice over, and few at a time, so that later requests find every adapter's pages in the prefix cache.
    cases = [(name, index) for index in range(len(subject.prompts)) for name in expected] * 2
    common = {"max_tokens": NEW_TOKENS, "logprobs": 0}
    requests = [common | {"model": name, "prompt": subject.prompts[index]} for name, index in cases]
    for (name, index), [choice] in zip(cases, subject.batch(requests, "--max-batch=5", *flags), strict=True):
        with subtests.test(name, prompt=index):
            subject.check_greedy(choice, expected[name][index])
