"""The GPU cases in PyTorch. Each function takes the case's inputs, in their order."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = dict[str, Tensor]
Work = Callable[[], Tensors]


def clip_loss(image: Tensor, text: Tensor, scale: Tensor) -> Tensor:
    logits = (scale * image) @ text.T
    pairs = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2


def causal_softmax(x: Tensor) -> Tensor:
    queries, keys = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    hidden = keys > queries[:, None] + (len(keys) - len(queries))
    return x.masked_fill(hidden, -torch.inf).softmax(-1)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return F.layer_norm(x, gamma.shape, gamma, beta)


def minilm(weights: Tensors, ids: Tensor, mask: Tensor) -> Tensor:
    def norm(name: str, x: Tensor) -> Tensor:
        gamma, beta = (weights[f"{name}.LayerNorm.{part}"] for part in ["weight", "bias"])
        return F.layer_norm(x, gamma.shape, gamma, beta, 1e-12)

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    words, types, positions = (
        weights[f"embeddings.{name}_embeddings.weight"]
        for name in ["word", "token_type", "position"]
    )
    x = norm("embeddings", F.embedding(ids, words) + types[0] + positions[: ids.shape[1]])
    seen = mask[:, None, None] != 0
    for layer in (f"encoder.layer.{i}" for i in range(6)):
        query, key, value = (
            linear(f"{layer}.attention.self.{role}", x).unflatten(2, (12, 32)).transpose(1, 2)
            for role in ["query", "key", "value"]
        )
        mixed = F.scaled_dot_product_attention(query, key, value, seen).transpose(1, 2).flatten(2)
        x = norm(f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", mixed))
        inner = F.gelu(linear(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", inner))
    return F.normalize((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "clip_loss": clip_loss,
    "sum over axis 0": lambda x: x.sum(0),
    "sum over axis 1": lambda x: x.sum(1),
    "sum of all": lambda x: x.sum(),
    "softmax": lambda x: x.softmax(-1),
    "masked softmax": lambda x, mask: (x * 0.125).masked_fill(mask, -torch.inf).softmax(-1),
    "causal softmax": causal_softmax,
    "attention": lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
    "causal attention": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "padded attention": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, ~mask),
    "rms_norm": lambda x, gamma: F.rms_norm(x, gamma.shape, gamma, 1e-5),
    "layer_norm": layer_norm,
    "residual layer_norm": lambda x, residual, *weights: layer_norm(x + residual, *weights),
    "cross_entropy": lambda x, labels: F.cross_entropy(x, labels),
    "add": lambda x, b: x + b,
    "gelu": lambda x: F.gelu(x),
    "silu(x) * b + bias": lambda x, b, bias: torch.addcmul(bias, F.silu(x), b),
    "cast to bf16 from": lambda x: x.bfloat16(),
    "cast to f32 from": lambda x: x.float(),
    "transposing copy": lambda x: x.T.flatten(),
    "swap of heads and tokens": lambda x: x.transpose(1, 2).reshape(-1, 16 * 64),
    "gather": lambda x, ids: F.embedding(ids, x),
    "product with bias": lambda x, w, bias: torch.addmm(bias, x, w),
}


def adamw_step(weight: Tensor, x: Tensor, compiled: bool) -> Work:
    weight = weight.clone()
    weight.grad = torch.empty_like(x)
    optimiser = torch.optim.AdamW([weight], fused=not compiled, foreach=compiled)
    step = compile_(optimiser.step) if compiled else optimiser.step

    def run() -> Tensors:
        weight.grad.copy_(x)  # This is the gradient of sum(weight * x).
        step()
        return {"updated.w": weight}

    return run


def compile_(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Block sizes are tuned again in each process, as the one that prepared shared its GPU."""
    torch.compiler.reset()
    options = {"autotune_local_cache": False}
    compiled: Callable[..., Tensor] = torch.compile(function, dynamic=False, options=options)
    return compiled


def knows(name: str) -> bool:
    return name in FUNCTIONS or name in ["AdamW step", "MiniLM"]


def work_of(name: str, inputs: Tensors, params: Tensors, compiled: bool = False) -> Work:
    """Returns work whose results have the same names as Plait's."""
    if name == "AdamW step":
        return adamw_step(params["w"], inputs["x"], compiled)
    function = FUNCTIONS[name] if name != "MiniLM" else partial(minilm, params)
    function = compile_(function) if compiled else function
    if "dy" not in inputs:
        return lambda: {"embedding" if name == "MiniLM" else "y0": function(*inputs.values())}
    *operands, seed = inputs.values()
    operands = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]

    def with_backward() -> Tensors:
        y = function(*operands)
        gradients = torch.autograd.grad(y, [x for x in operands if x.requires_grad], seed.to(y))
        # The gradient of a sum is only a view until it is written out.
        results = [y.detach(), *(gradient.contiguous() for gradient in gradients)]
        return {f"y{i}": result for i, result in enumerate(results)}

    return with_backward


def replayed(work: Work) -> Work:
    """Returns the same work as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    with torch.cuda.graph(graph, stream=stream):
        results = work()

    def replay(_kept_alive: Work = work) -> Tensors:
        graph.replay()
        return results

    return replay
