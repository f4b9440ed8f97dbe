"""Reranks sentences with a cross-encoder, whose graph is built on its published weights."""

import numpy as np
import plait
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
LAYERS, WIDTH, HEADS = 6, 384, 12


def cross_encoder() -> plait.Graph:
    graph = plait.Graph()
    ids, types, mask = (graph.input(name, "i64", ["n", "len"]) for name in ("ids", "types", "mask"))

    def weight(name: str, *shape: int) -> plait.Var:
        return graph.param(name, "f32", shape)

    def linear(x: plait.Var, name: str, size: int = WIDTH) -> plait.Var:
        matrix = weight(f"{name}.weight", size, int(x.shape[-1]))
        return plait.matmul(x, matrix, transpose_b=True) + weight(f"{name}.bias", size)

    def norm(x: plait.Var, name: str) -> plait.Var:
        gamma, beta = (weight(f"{name}.LayerNorm.{part}", WIDTH) for part in ("weight", "bias"))
        return plait.layer_norm(x, gamma, beta, eps=1e-12)

    def table(name: str, rows: int) -> plait.Var:
        return weight(f"bert.embeddings.{name}_embeddings.weight", rows, WIDTH)

    x = table("word", 30522)[ids] + table("token_type", 2)[types]
    x = norm(x + table("position", 512)[: ids.shape[1]], "bert.embeddings")
    for layer in (f"bert.encoder.layer.{i}" for i in range(LAYERS)):
        parts = (linear(x, f"{layer}.attention.self.{part}") for part in ("query", "key", "value"))
        q, k, v = (plait.transpose(p.reshape("n", "len", HEADS, -1), [0, 2, 1, 3]) for p in parts)
        y = plait.transpose(plait.attention(q, k, v, (mask == 0)[:, None, None]), [0, 2, 1, 3])
        y = linear(y.reshape(x.shape), f"{layer}.attention.output.dense")
        x = norm(x + y, f"{layer}.attention.output")
        y = plait.gelu(linear(x, f"{layer}.intermediate.dense", 4 * WIDTH))
        x = norm(x + linear(y, f"{layer}.output.dense"), f"{layer}.output")
    pooled = plait.tanh(linear(x[:, 0], "bert.pooler.dense"))
    graph.output("scores", linear(pooled, "classifier", 1)[:, 0])
    graph.set_weights(hf_hub_download(MODEL, "model.safetensors"))
    return graph


if __name__ == "__main__":
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    query = "How many people live in Berlin?"
    texts = ["Berlin is known for its museums.", "Berlin has 3.7 million residents.", "I like tea."]
    batch = tokenizer.encode_batch([(query, text) for text in texts], padding=Padding())
    ids, types, mask = np.stack([[e.ids, e.type_ids, e.attention_mask] for e in batch], axis=1)
    outputs = plait.Session(cross_encoder()).run({"ids": ids, "types": types, "mask": mask})
    for score, text in sorted(zip(outputs["scores"], texts, strict=True), reverse=True):
        print(f"{score:6.2f}  {text}")
