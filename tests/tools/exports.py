"""Models from Hugging Face, exported to ONNX as their users would."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

SMALL = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}
TEXT = {**SMALL, "vocab_size": 99, "max_position_embeddings": 64}
IMAGE = {**SMALL, "image_size": 16, "patch_size": 4}
QUICK_GELU = frozenset({"sigmoid"})


@dataclass
class Family:
    model: type
    small: dict
    published: str = ""
    image_size: int = 0
    options: dict = field(default_factory=dict)
    keeps: frozenset = frozenset()  # Operators that are no part of a fused one.


FAMILIES = {
    "bert": Family(hf.BertModel, TEXT),
    "llama": Family(
        hf.LlamaForCausalLM,
        {**TEXT, "num_key_value_heads": 3},
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        options={"use_cache": False},
    ),
    "gpt2": Family(
        hf.GPT2LMHeadModel,
        {"n_embd": 48, "n_layer": 2, "n_head": 6, "vocab_size": 99, "n_positions": 64},
        "distilbert/distilgpt2",
        options={"use_cache": False},
    ),
    "t5": Family(
        hf.T5EncoderModel,
        {"d_model": 48, "d_kv": 4, "d_ff": 96, "num_layers": 2, "num_heads": 6, "vocab_size": 99},
        "google/flan-t5-small",
    ),
    "clip_text": Family(
        hf.CLIPTextModel, {**TEXT, "eos_token_id": 1, "bos_token_id": 0}, keeps=QUICK_GELU
    ),
    "clip_vision": Family(hf.CLIPVisionModel, IMAGE, image_size=16, keeps=QUICK_GELU),
    "vit": Family(hf.ViTModel, IMAGE, image_size=16),
    "dinov2": Family(hf.Dinov2Model, IMAGE, "facebook/dinov2-small", image_size=16),
}


class Exported(torch.nn.Module):
    def __init__(self, model, options):
        super().__init__()
        self.model = model
        self.options = options

    def forward(self, first, attention_mask=None):
        masks = {} if attention_mask is None else {"attention_mask": attention_mask}
        result = self.model(first, **masks, **self.options)
        return tuple(result[key] for key in result if torch.is_tensor(result[key]))


def small_model(family):
    torch.manual_seed(0)
    model = family.model(family.model.config_class(**family.small))
    # Fresh norms and biases are ones and zeros, which would hide a mix-up of them.
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def inputs_for(image_size, batch, length, seed=0):
    """Text is padded at its end, and the last of three or more rows is all padding."""
    random = np.random.default_rng(seed)
    if image_size:
        return {"pixel_values": random.normal(size=(batch, 3, image_size, image_size)).astype("f4")}
    lengths = np.r_[length, random.integers(1, length + 1, batch - 1)]
    if batch > 2:
        lengths[-1] = 0
    return {
        "input_ids": random.integers(0, 99, (batch, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype("i8"),
    }


def write(module, inputs, axes, path, dynamo, opset=None, optimize=True):
    """`axes` names some axes of each input. The first output is y."""
    sizes = {"dynamic_shapes": list(axes.values())} if dynamo else {"dynamic_axes": axes}
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=["y"],
            dynamo=dynamo,
            opset_version=opset,
            optimize=optimize,
            verbose=False,
            **sizes,
        )


def export(model, family, path, image_size, older_opset=None):
    """With `older_opset`, it uses the exporter that traces through TorchScript."""
    inputs = inputs_for(image_size, 2, 7)
    axes = dict.fromkeys(inputs, {0: "batch"} if image_size else {0: "batch", 1: "seq"})
    write(Exported(model, family.options), inputs, axes, path, older_opset is None, older_opset)


def export_module(module, x, path, dynamo, dims):
    """A module from x, whose first dims have these names, to y."""
    write(module, {"x": x}, {"x": dict(enumerate(dims))}, path, dynamo)


@dataclass
class Media:
    """A model of images or sound. It is exported at the first of its sizes, and run at all."""

    make: Callable[[], torch.nn.Module]
    shapes: dict
    sizes: list
    options: dict = field(default_factory=dict)
    optimize: bool = True

    def inputs(self, sizes):
        random = np.random.default_rng(0)
        shapes = {name: [sizes.get(d, d) for d in shape] for name, shape in self.shapes.items()}
        return {
            name: random.integers(0, 999, shape)
            if name.endswith("ids")
            else random.normal(size=shape).astype("f4")
            for name, shape in shapes.items()
        }

    def module(self):
        return (Decoder if len(self.shapes) > 1 else Exported)(self.make(), self.options).eval()

    def export(self, module, path, dynamo):
        axes = {
            name: {axis: dim for axis, dim in enumerate(shape) if isinstance(dim, str)}
            for name, shape in self.shapes.items()
        }
        write(module, self.inputs(self.sizes[0]), axes, path, dynamo, optimize=self.optimize)


class Decoder(Exported):
    def forward(self, input_ids, encoder_hidden_states):
        return self.model(
            decoder_input_ids=input_ids,
            # Without a mask, transformers calls an operator that the older exporter lacks.
            decoder_attention_mask=torch.ones_like(input_ids),
            encoder_outputs=(encoder_hidden_states,),
            **self.options,
        ).logits


def published(model, name):
    return lambda: model.from_pretrained(name, dtype=torch.float32)


def small(model, **config):
    return lambda: small_model(Family(model, config))


def detr():
    """The checkpoint names its backbone's weights as timm does, which is not installed."""
    name = "facebook/detr-resnet-50"
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    prefix = "model.backbone.conv_encoder.model."
    renames = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
    for stage, blocks in enumerate([3, 4, 6, 3]):
        for block in range(blocks):
            old, new = f"layer{stage + 1}.{block}", f"encoder.stages.{stage}.layers.{block}"
            for i, (short, kind) in enumerate([("conv", "convolution"), ("bn", "normalization")]):
                renames[f"{old}.downsample.{i}"] = f"{new}.shortcut.{kind}"
                renames |= {f"{old}.{short}{k + 1}": f"{new}.layer.{k}.{kind}" for k in range(3)}
    for key in [key for key in weights if key.startswith(prefix)]:
        layer, _, weight = key.removeprefix(prefix).rpartition(".")
        weights[f"{prefix}{renames[layer]}.{weight}"] = weights.pop(key)
    config = hf.DetrConfig(backbone_config=hf.ResNetConfig(out_features=["stage4"]), num_labels=91)
    model, loading = hf.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not loading["missing_keys"], loading
    return model


def picture(size=None):
    return {"pixel_values": ["batch", 3, size or "height", size or "width"]}


BATCHES = [{"batch": 2}, {"batch": 3}]
PICTURES = [{"batch": 2, "height": 32, "width": 48}, {"batch": 3, "height": 40, "width": 24}]
WHISPER = published(hf.WhisperForConditionalGeneration, "openai/whisper-tiny")

SMALL_MEDIA = {
    "convnext": Media(
        small(hf.ConvNextModel, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
        picture(),
        PICTURES,
    ),
    "mobilenet": Media(small(hf.MobileNetV2Model, depth_multiplier=0.1), picture(32), BATCHES),
    "swin": Media(
        small(
            hf.SwinModel,
            image_size=32,
            embed_dim=8,
            depths=[2, 1],
            num_heads=[2, 4],
            window_size=4,
        ),
        picture(32),
        BATCHES,
    ),
    "dinov3": Media(
        small(hf.DINOv3ViTModel, **{**IMAGE, "patch_size": 8, "num_register_tokens": 2}),
        picture(),
        PICTURES,
    ),
}

PUBLISHED_MEDIA = {
    "resnet-50": Media(
        published(hf.ResNetForImageClassification, "microsoft/resnet-50"),
        picture(224),
        BATCHES,
        # PyTorch 2.10 folds two batch norms into biases of one name, which makes an invalid model.
        optimize=False,
    ),
    "whisper-tiny-encoder": Media(
        lambda: WHISPER().get_encoder(), {"input_features": ["batch", 80, 3000]}, BATCHES
    ),
    "whisper-tiny-decoder": Media(
        WHISPER,
        {"input_ids": ["batch", "seq"], "encoder_hidden_states": ["batch", 1500, 384]},
        [{"batch": 2, "seq": 7}, {"batch": 3, "seq": 20}, {"batch": 1, "seq": 1}],
        {"use_cache": False},
    ),
    "wav2vec2": Media(
        published(hf.Wav2Vec2ForCTC, "facebook/wav2vec2-base-960h"),
        {"input_values": ["batch", "samples"]},
        [{"batch": 2, "samples": 8000}, {"batch": 3, "samples": 17777}],
    ),
    "detr": Media(
        detr,
        picture(),
        [{"batch": 2, "height": 128, "width": 160}, {"batch": 3, "height": 250, "width": 201}],
    ),
}
