"""Embeds sentences with an ONNX model, and ranks them by how close they are to a query."""

import numpy as np
import plait
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
session = plait.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

texts = ["How do I bake bread?", "The train leaves at noon.", "Knead the dough, and let it rise."]
batch = tokenizer.encode_batch(texts, padding=Padding())
ids, mask = np.array([e.ids for e in batch]), np.array([e.attention_mask for e in batch])
[hidden] = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})

vectors = (hidden * mask[..., None]).sum(axis=1)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
for score, text in sorted(zip(vectors[1:] @ vectors[0], texts[1:], strict=True), reverse=True):
    print(f"{score:5.2f}  {text}")
