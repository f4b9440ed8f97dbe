"""PyTorch's side of each case."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel

torch.set_num_threads(2)
Results = dict[str, torch.Tensor]


def export(name: str, path: Path) -> None:
    """The first output is the only one. MobileNet's weights are random."""
    import transformers as hf

    options, given, axes = {}, torch.zeros(2, 3, 224, 224), {0: "batch"}
    if name == "distilgpt2":
        model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        options, given = {"use_cache": False}, torch.zeros(2, 7, dtype=torch.int64)
        axes[1] = "seq"
    elif name == "whisper":
        model = hf.WhisperModel.from_pretrained("openai/whisper-tiny").get_encoder()
        given = torch.zeros(2, 80, 3000)
    elif name == "resnet":
        model = hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    else:
        config = hf.MobileNetV2Config(tf_padding=False, initializer_range=0.1)
        model = hf.MobileNetV2ForImageClassification(config)
    forward = model.eval().forward
    model.forward = lambda x: forward(x, **options)[0]
    # The newer exporter gives two of ResNet's folded biases one name, which spoils the file.
    dynamo = name != "resnet"
    first = model.main_input_name
    sizes: dict[str, Any] = (
        {"dynamic_shapes": [axes]} if dynamo else {"dynamic_axes": {first: axes}}
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (given,),
            path,
            input_names=[first],
            output_names=["y"],
            dynamo=dynamo,
            verbose=False,
            **sizes,
        )


def clip_loss(t: Results) -> Results:
    image, text, scale = (
        x.detach().requires_grad_() for x in [t["image"], t["text"], torch.tensor(0.1)]
    )
    logits = (scale * image) @ text.T
    labels = torch.arange(len(logits))
    loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
    results = [loss, *torch.autograd.grad(loss, [image, text, scale])]
    return {f"y{i}": result for i, result in enumerate(results)}


def linear_loss(t: Results) -> Results:
    x, weight = (t[name].detach().requires_grad_() for name in ["x", "weight"])
    loss = F.cross_entropy(F.linear(0.05 * x, weight), t["labels"])
    results = [loss, *torch.autograd.grad(loss, [x, weight])]
    return {f"y{i}": result for i, result in enumerate(results)}


def attention(t: Results) -> Results:
    q, k, v = (t[name].detach().requires_grad_() for name in "qkv")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    results = [y, *torch.autograd.grad(y, [q, k, v], t["dy"])]
    return {f"y{i}": result for i, result in enumerate(results)}


def minilm_backward(t: Results, attention: str) -> Callable[[], Results]:
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model: Any = AutoModel.from_pretrained(
        name, add_pooling_layer=False, attn_implementation=attention
    )
    weights = dict(model.eval().named_parameters())

    def run() -> Results:
        mask = t["attention_mask"]
        tokens = model(t["input_ids"], attention_mask=mask).last_hidden_state
        embedding = F.normalize((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        gradients = torch.autograd.grad(embedding, list(weights.values()), t["seed"])
        return {f"d.{name}": g for name, g in zip(weights, gradients, strict=True)}

    return run


def load(work: str, trial: Path, _model: object) -> list[Callable[[], Results]]:
    """Returns the ways to do the work. Outputs are bound wherever PyTorch has a form for that."""
    t = {name: tensor.clone() for name, tensor in load_file(trial).items()}
    y = {name: torch.empty_like(t[name]) for name in ["y0", "y1"] if name in t}
    forms: dict[str, Callable[[], Results]] = {
        "rms_norm": lambda: {"y0": F.rms_norm(t["x"], t["gamma"].shape, t["gamma"], 1e-5)},
        "softmax": lambda: {"y0": torch.softmax(t["x"], -1, out=y["y0"])},
        "sum0": lambda: {"y0": torch.sum(t["x"], 0, out=y["y0"])},
        "sum1": lambda: {"y0": torch.sum(t["x"], 1, out=y["y0"])},
        "all_gather": lambda: {name: torch.cat([t["a"], t["b"]], out=y[name]) for name in y},
        "attention": lambda: attention(t),
        "clip_loss": lambda: clip_loss(t),
        "linear_loss": lambda: linear_loss(t),
    }
    ways = [forms[work]] if work in forms else [minilm_backward(t, a) for a in ["eager", "sdpa"]]
    for way in ways:
        results = way()
        floor = 1e-3 * max(result.abs().max() for result in results.values())
        for name, result in results.items():
            tolerance = 2e-2 if result.dtype == torch.bfloat16 else 1e-3
            error = (result.float() - t[name].float()).abs().max()
            assert error <= tolerance * max(result.abs().max(), floor), f"{name} is off by {error}"
    return ways
