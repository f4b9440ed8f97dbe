"""Chats with SmolLM2 in int8, a line at a time: chat.py [EXPORT.onnx]"""

import sys

import numpy as np
import plait
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, WIDTH, HEAD, KEY_HEADS, MLP, WORDS, END = 30, 576, 64, 3, 1536, 49152, 2


def llama() -> plait.Graph:
    """Builds the decoder on the published weights, for those who have no ONNX export."""
    graph = plait.Graph()
    ids, past = graph.input("input_ids", "i64", [1, "n"]), graph.input("past_length", "i64", [])

    def linear(x: plait.Var, name: str, size: int = WIDTH) -> plait.Var:
        weight = graph.param(f"{name}_proj.weight", "f32", [size, int(x.shape[-1])])
        return plait.matmul(x, weight, transpose_b=True)

    def norm(x: plait.Var, name: str) -> plait.Var:
        return plait.rms_norm(x, graph.param(f"{name}.weight", "f32", [WIDTH]))

    def heads(x: plait.Var, name: str, count: int) -> plait.Var:
        return plait.transpose(
            linear(x, name, count * HEAD).reshape(1, "n", count, -1), [0, 2, 1, 3]
        )

    def cached(x: plait.Var, name: str) -> plait.Var:
        cache = graph.state(name, "f32", [1, KEY_HEADS, "capacity", HEAD])
        return plait.append(cache, x, past, axis=2)

    positions = (plait.arange(graph, "n") + past)[:, None]
    future = plait.arange(graph, "capacity") > positions
    angles = positions.astype("f32") * np.tile(1e5 ** -(np.arange(0, HEAD, 2) / HEAD), 2)
    turn = plait.cos(angles), plait.sin(angles)
    table = graph.param("model.embed_tokens.weight", "f32", [WORDS, WIDTH])
    x = table[ids]
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        h, name = norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn"
        q = plait.rotary(heads(h, f"{name}.q", WIDTH // HEAD), *turn)
        k = cached(plait.rotary(heads(h, f"{name}.k", KEY_HEADS), *turn), f"{name}.keys")
        v = cached(heads(h, f"{name}.v", KEY_HEADS), f"{name}.values")
        y = plait.transpose(plait.attention(q, k, v, future), [0, 2, 1, 3])
        x += linear(y.reshape(x.shape), f"{name}.o")
        h, name = norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp"
        y = plait.silu(linear(h, f"{name}.gate", MLP)) * linear(h, f"{name}.up", MLP)
        x += linear(y, f"{name}.down")
    graph.output("logits", plait.matmul(norm(x[:, -1], "model.norm"), table, transpose_b=True))
    graph.set_weights(hf_hub_download(MODEL, "model.safetensors"))
    return graph


tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
model = sys.argv[1] if len(sys.argv) > 1 else llama()
chat = plait.Generator(plait.Session(model, for_generation=True, quantize="int8"))
chat.append(tokenizer.encode("<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n").ids)
print("Type a message, or Ctrl-D to leave.", file=sys.stderr)
for line in sys.stdin:
    turn = f"<|im_start|>user\n{line.strip()}<|im_end|>\n<|im_start|>assistant\n"
    text = tokenizer.decode_stream(skip_special_tokens=True)
    for token in chat.generate(tokenizer.encode(turn).ids, 200, stop_tokens=[END]):
        print(text.step(token) or "", end="", flush=True)
    chat.append(tokenizer.encode("\n" if chat.tokens[-1] == END else "<|im_end|>\n").ids)
    print()
