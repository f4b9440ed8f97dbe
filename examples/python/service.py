"""Serves embeddings as OpenAI's API does, and reranking as Cohere's does: uvicorn service:app"""

import base64
import os
from typing import Annotated, Any, Literal

import numpy as np
import plait
import rerank
from fastapi import FastAPI, HTTPException
from huggingface_hub import hf_hub_download
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

EMBEDDER = "Xenova/all-MiniLM-L6-v2"
TIMEOUT = 60
Text = Annotated[str, Field(max_length=100_000)]
Texts = Annotated[list[Text], Field(min_length=1, max_length=2048)]

# The two models share the threads, and a quarter of the memory.
threads = plait.SharedThreads()
budget = plait.MemoryBudget(plait.available_devices()[0].memory_bytes // 4)


class Model:
    def __init__(self, name: str, graph: plait.Graph, inputs: list[str], output: str) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()
        session = plait.Session(graph, devices=os.environ.get("DEVICES"), threads=threads)
        self.batcher = plait.Batcher(session, budget=budget)
        self.inputs, self.output = inputs, output

    def __call__(self, texts: list[str] | list[tuple[str, str]]) -> tuple[list[Any], int]:
        """Each text is a request of its own, so none is padded. Returns the count of tokens too."""
        encoded = self.tokenizer.encode_batch(texts, padding=None, truncation=None)
        requests = []
        for text in encoded:
            rows = [text.ids], [text.type_ids], [text.attention_mask]
            feed = dict(zip(self.inputs, rows, strict=True))
            requests.append(self.batcher.submit(feed, [self.output], timeout=TIMEOUT))
        try:
            return [each.result()[self.output][0] for each in requests], sum(map(len, encoded))
        except (ValueError, TimeoutError, RuntimeError) as error:
            raise HTTPException(400 if isinstance(error, ValueError) else 503, str(error)) from None
        finally:
            requests.clear()  # This cancels any that are left.


def embedder() -> plait.Graph:
    graph = plait.Graph.load(hf_hub_download(EMBEDDER, "onnx/model.onnx"))
    mean = plait.mean(graph.outputs["last_hidden_state"], axes=1)
    graph.output("vector", mean * plait.rsqrt(plait.sum(mean * mean, axes=1, keepdims=True)))
    return graph


embed = Model(EMBEDDER, embedder(), ["input_ids", "token_type_ids", "attention_mask"], "vector")
score = Model(rerank.MODEL, rerank.cross_encoder(), ["ids", "types", "mask"], "scores")
app = FastAPI()


class EmbeddingRequest(BaseModel):
    input: Text | Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Literal[384] | None = None


@app.post("/v1/embeddings")
def embeddings(request: EmbeddingRequest) -> dict[str, Any]:
    vectors, tokens = embed([request.input] if isinstance(request.input, str) else request.input)
    packed = request.encoding_format == "base64"
    values = [base64.b64encode(v).decode() if packed else v.tolist() for v in vectors]
    return {
        "object": "list",
        "model": EMBEDDER,
        "data": [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(values)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


class RerankRequest(BaseModel):
    query: Text
    documents: Texts
    top_n: Annotated[int, Field(ge=1)] | None = None


@app.post("/rerank")
def reranked(request: RerankRequest) -> dict[str, Any]:
    logits, tokens = score([(request.query, document) for document in request.documents])
    relevance = (1 / (1 + np.exp(-np.array(logits, np.float64)))).tolist()
    best = sorted(range(len(relevance)), key=lambda i: -relevance[i])[: request.top_n]
    return {
        "model": rerank.MODEL,
        "results": [{"index": i, "relevance_score": relevance[i]} for i in best],
        "usage": {"total_tokens": tokens},
    }
