"""A peer of plait-bench: peer.py NAME SCRATCH [DEVICE]

It answers each line of its input with one: `model NAME` with a path, `load WORK` once its results
agree with Plait's, and `time` with seconds. "Processes" answers `seconds|bytes PROGRAM`, where
that is plait or onnxruntime on MiniLM, or the name of a model that Plait generates from.

With a DEVICE it does the GPU cases there. A `load` may then answer `cannot WHY` or `differs HOW`,
and `prepare WORK` compiles the work into a cache for a later process.
"""

import importlib
import os
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PLAIT = str(ROOT / "build/plait")
TURN = 0.05
MODULES = {
    "PyTorch": "peer_pytorch",
    "Gloo": "peer_gloo",
    "ONNX Runtime": "peer_onnxruntime",
    "OpenVINO": "peer_openvino",
    "llama.cpp": "peer_llama_cpp",
}


def exported(name: str, scratch: Path) -> Path:
    """Returns a model of `tools/dev models`. NAME:int8 is that model after `plait import`."""
    source, _, kind = name.partition(":")
    path = Path(os.environ["PLAIT_MODELS"], source, "model.onnx")
    if not kind:
        return path if path.exists() else path.parent
    imported = scratch / f"{source}-{kind}.json"
    if not imported.exists():
        command = [PLAIT, "import", str(path), "--quantize", kind, "-o", str(imported)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return imported


def model(name: str, scratch: Path) -> str:
    if "PLAIT_MODELS" in os.environ:
        return str(exported(name, scratch))
    from huggingface_hub import hf_hub_download

    if name == "minilm":
        return str(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if name == "minilm_weights":
        return str(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))
    path = scratch / f"{name}.onnx"
    if not path.exists():
        importlib.import_module("peer_pytorch").export(name, path)
    return str(path)


def turn_of(work: Callable[[], object]) -> float:
    times: list[float] = []
    total = 0.0
    while total < TURN:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return statistics.median_low(times)


def first_result(program: str, scratch: Path) -> dict[str, float]:
    """A child's peak of memory starts from its parent's, so this process loads no library."""
    minilm = model("minilm", scratch)
    if program == "plait":
        options = "--random 0 --dim batch_size=1,sequence_length=128 --threads 2 --devices cpu"
        command = [PLAIT, "run", minilm, *options.split()]
    elif program != "onnxruntime":
        prompt = scratch / "prompt.npy"
        write = "import numpy, sys; numpy.save(sys.argv[1], numpy.arange(256)[None])"
        subprocess.run([sys.executable, "-c", write, str(prompt)], check=True)
        options = f"--new-tokens 256 --threads 2 --devices cpu -i input_ids={prompt}"
        command = [PLAIT, "generate", model(program, scratch), *options.split(maxsplit=7)]
    else:
        command = [str(scratch / "first_result"), minilm]
        if not Path(command[0]).exists():
            header = next(Path(sys.prefix, "include").rglob("onnxruntime_c_api.h"))
            library = f"{sys.prefix}/lib"
            source = ["-x", "c", ROOT / "tools/bench/first_result.c", f"-I{header.parent}"]
            link = [f"-L{library}", f"-Wl,-rpath,{library}", "-lonnxruntime", "-o", command[0]]
            subprocess.run([*os.environ["CXX"].split(), *map(str, source), *link], check=True)
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    child = subprocess.Popen(command, env={}, stdout=quiet, stderr=quiet)
    _, status, used = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != 0:
        sys.exit(f"{command} failed")
    return {"seconds": time.perf_counter() - start, "bytes": used.ru_maxrss * 1024}


def fastest(forms: list[Callable[[], object]]) -> Callable[[], object]:
    if len(forms) == 1:
        return forms[0]
    return min(forms, key=lambda form: min(turn_of(form) for _ in range(2)))


def main() -> None:
    name, scratch, device = sys.argv[1], Path(sys.argv[2]), "".join(sys.argv[3:])
    trial = scratch / "trial.safetensors"
    # ONNX Runtime and OpenVINO would otherwise report their use to their makers.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print to the standard output.
    peer = importlib.import_module("peer_gpu") if device else None
    forms: list[Callable[[], object]] = []
    for line in sys.stdin:
        request, _, what = line.strip().partition(" ")
        answer: object = "ready"
        if request == "model":
            answer = model(what, scratch)
        elif request == "time":
            answer = turn_of(forms[0]) / (peer.CALLS if peer else 1)
        elif peer:
            forms = []  # The last case's memory is freed first.
            try:
                if request == "prepare":
                    peer.prepare(what, device)
                else:
                    forms = [fastest(peer.load(name, what, device, trial))]
            except Exception as error:
                if not isinstance(error, NotImplementedError):
                    traceback.print_exc()
                verdict = "differs" if isinstance(error, peer.Difference) else "cannot"
                answer = " ".join([verdict, *str(error).replace("|", " ").split()])[:120]
        elif request == "load":
            load = importlib.import_module(MODULES[name]).load
            forms = [fastest(load(what, trial, lambda m: model(m, scratch)))]
        else:
            answer = first_result(what, scratch)[request]
        print(answer, file=answers)


if __name__ == "__main__":
    main()
