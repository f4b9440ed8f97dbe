"""Starts the example service of the working folder, and checks it with OpenAI's client."""

import concurrent.futures
import socket
import subprocess
import unittest

import numpy as np
import openai

TEXTS = ["How do I bake bread?", "The train leaves at noon.", "Knead the dough, and let it rise."]
COSINES = [1, 0.026309, 0.507642]  # ONNX Runtime gives these, with the first text.


class Service(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        # Connections wait in the socket's queue while the models load.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = ["uvicorn", "service:app", "--log-level", "warning", "--fd"]
            fd, port = listener.fileno(), listener.getsockname()[1]
            server = cls.enterClassContext(subprocess.Popen([*command, str(fd)], pass_fds=[fd]))
        cls.addClassCleanup(server.terminate)
        direct = openai.DefaultHttpxClient(trust_env=False)
        cls.url = f"http://127.0.0.1:{port}"
        cls.client = openai.OpenAI(
            base_url=f"{cls.url}/v1", api_key="-", max_retries=0, http_client=direct
        )

    def embed(self, texts, **options):
        answer = self.client.embeddings.create(model="minilm", input=texts, **options)
        return [item.embedding for item in answer.data]

    def test_embeddings_are_the_models_whoever_else_is_asking(self):
        vectors = self.embed(TEXTS)
        np.testing.assert_allclose(np.dot(vectors, vectors[0]), COSINES, atol=1e-4)
        self.assertEqual(self.embed(TEXTS, encoding_format="float"), vectors)
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            self.assertEqual(list(pool.map(self.embed, TEXTS * 16)), [[v] for v in vectors] * 16)

    def test_a_text_that_is_too_long_is_refused_and_not_cut(self):
        with self.assertRaises(openai.BadRequestError) as refused:
            self.embed(["a", "word " * 600])
        self.assertIn("512", refused.exception.response.text)

    def test_reranking_gives_the_cross_encoders_scores(self):
        documents = ["I like tea.", "Berlin has 3.7 million residents.", "Dogs bark."]
        body = {"query": "How many people live in Berlin?", "documents": documents, "top_n": 1}
        [best] = self.client.post(f"{self.url}/rerank", body=body, cast_to=object)["results"]
        self.assertEqual(best["index"], 1)
        # Transformers gives this pair the logit 8.8138.
        self.assertAlmostEqual(best["relevance_score"], 1 / (1 + np.exp(-8.8138)), 6)


if __name__ == "__main__":
    unittest.main()
