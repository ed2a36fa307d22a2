"""A tiny Llama checkpoint, and ways to run the program on it."""

import json
import subprocess

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BOM = b"\xef\xbb\xbf"
CONTEXT = 256
VOCABULARY = 258
TEMPLATE = """{% for message in messages %}
<|start|>{{ message.role }}
{{ message.content }}<|end|>
{% endfor %}
{% if add_generation_prompt %}
<|start|>{{ speaker | default('assistant') }}
{% endif %}
"""


def write_checkpoint(folder):
    """Every token is one byte. Only letters get a logit, so greedy answers are printable and endless."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))

    random = np.random.default_rng(0)
    width = 32

    def matrix(rows):
        return random.normal(0, 0.3, (rows, width)).astype(np.float32)

    tensors = {"model.embed_tokens.weight": matrix(VOCABULARY), "model.norm.weight": np.ones(width, np.float32)}
    tensors["lm_head.weight"] = np.zeros((VOCABULARY, width), np.float32)
    tensors["lm_head.weight"][[vocabulary[letter] for letter in letters]] = matrix(len(letters))
    for layer in range(2):
        for name in ["input_layernorm", "post_attention_layernorm"]:
            tensors[f"model.layers.{layer}.{name}.weight"] = np.ones(width, np.float32)
        for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]:
            tensors[f"model.layers.{layer}.{name}_proj.weight"] = matrix(width)
    save_file(tensors, folder / "model.safetensors")

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    generation = {"eos_token_id": tokenizer.token_to_id("<|end|>"), "do_sample": False}
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}, indent=2))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def write_adapter(folder):
    """A LoRA for that checkpoint, as PEFT saves one."""
    folder.mkdir()
    random = np.random.default_rng(1)
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    shapes = {name.format("A"): (4, 32), name.format("B"): (32, 4)}
    tensors = {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"layers_to_transform": [0]}))
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def json_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def from_windows(text):
    return BOM + text.replace(b"\n", b"\r\n")


def user(text):
    return {"role": "user", "content": text}


class Program:
    """Runs tessera with no GPU in sight, so that results are exact, and with no hub."""

    def __init__(self, path, home):
        self.path = path
        self.environment = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "HF_HOME": str(home), "TERM": "xterm"}

    def start(self, *arguments, **streams):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.Popen([self.path, *map(os_text, arguments)], env=self.environment, **streams)

    def finish(self, process, stdin=None, status=0):
        try:
            stdout, stderr = process.communicate(stdin, timeout=120)
        finally:
            process.kill()
        assert process.returncode == status, stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr.decode(errors="replace"))

    def __call__(self, *arguments, stdin=b"", status=0):
        return self.finish(self.start(*arguments), stdin, status)

    def json(self, *arguments, **options):
        return [json.loads(line) for line in self(*arguments, **options).stdout.splitlines()]

    def error(self, *arguments, status=1, **options):
        """The one message of a command that must fail and print no result."""
        result = self(*arguments, status=status, **options)
        assert result.stdout == b""
        return only_error(result)


def os_text(argument):
    return argument if isinstance(argument, bytes) else str(argument)


def only_error(result):
    lines = result.stderr.splitlines()
    assert [line for line in lines if line.startswith("error: ")] == lines[-1:] != []
    return lines[-1]
