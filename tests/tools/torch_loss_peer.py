"""Compares `plait.torch.clip_loss`, on ranks of `torch.distributed`, with a dense loss in f64."""

import copy
import ctypes
import datetime
import gc
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from plait.torch import clip_loss
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

CHECK = unittest.TestCase()
UNEVEN = [5, 2, 0]


def dense_loss(image, text, scale):
    logits = scale * image @ text.T
    labels = torch.arange(len(logits))
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def features(pairs, width=6, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return F.normalize(torch.randn(2, pairs, width, generator=generator), dim=2).to(dtype)


def leaves(*tensors):
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


def rank_in(group):
    return 0 if group is None else group.rank()


def compare(group, sizes, *, loss=clip_loss, width=6, dtype=torch.float32, weights=None):
    """Checks the loss and its gradients, where each rank has its size and weights its loss."""
    rank, weights = rank_in(group), weights or [1.0] * len(sizes)
    whole, scale = features(sum(sizes), width, dtype), torch.tensor(7.0)
    reference = leaves(*whole.double(), scale.double())
    expected = dense_loss(*reference)
    (expected * sum(weights)).backward()

    own = leaves(*(side.split(sizes)[rank] for side in whole), scale)
    result = loss(*own, group=group)
    assert_close(result, expected.float())
    result *= weights[rank]
    result.backward()
    for mine, theirs in zip(own[:2], reference[:2], strict=True):
        assert_close(mine.grad, theirs.grad.split(sizes)[rank].to(dtype))
    assert_close(own[2].grad, reference[2].grad.float() / len(sizes))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.image, self.text = nn.Linear(6, 4), nn.Linear(6, 4)
        self.log_scale = nn.Parameter(torch.ones(1))

    def forward(self, image, text):
        return F.normalize(self.image(image)), F.normalize(self.text(text)), self.log_scale.exp()


def train_like_one_process(wrap):
    alone = Towers().double()
    shared = wrap(copy.deepcopy(alone).float())
    optimisers = [torch.optim.SGD(model.parameters(), 0.1, 0.9) for model in [alone, shared]]
    for step in range(10):
        batch = features(sum(UNEVEN), seed=step)
        own = batch.split(UNEVEN, dim=1)[dist.get_rank()]
        losses = (
            dense_loss(*alone(*batch.double())),
            clip_loss(*shared(*own), group=dist.group.WORLD),
        )
        assert_close(losses[1], losses[0].float())
        for loss, optimiser in zip(losses, optimisers, strict=True):
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    for expected, param in zip(alone.parameters(), shared.parameters(), strict=True):
        whole = param.full_tensor() if hasattr(param, "full_tensor") else param
        assert_close(whole, expected.float())


def ten_ddp_steps(world):
    train_like_one_process(nn.parallel.DistributedDataParallel)


def ten_fsdp_steps(world):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    train_like_one_process(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (3,))))


def sizes_dtypes_and_weights(world):
    for sizes in [UNEVEN, [0, 0, 1], [3, 3, 3], [0, 700, 301]]:
        compare(world, sizes, weights=[0.5, 0.0, -3.0])
    for dtype in [torch.bfloat16, torch.float16]:
        compare(world, [40, 0, 9], width=70, dtype=dtype)
    compare(None, [9])
    nothing = leaves(*features(0), torch.tensor(1.0))
    loss = clip_loss(*nothing, group=world)
    loss.backward()
    assert loss.isnan() and nothing[2].grad == 0


def mixed_precision(world):
    # Unscaled, every gradient here would be 0 in f16.
    compare(world, [50, 50, 28], dtype=torch.float16, weights=[2.0**-26 * 65536] * 3)
    image, text = leaves(*features(4, dtype=torch.float16))
    (clip_loss(image, text, 7, group=world) * 2.0**40).backward()
    assert image.grad.isinf().any(), "GradScaler needs to see an overflow"

    def under_autocast(image, text, scale, group):
        with torch.autocast("cpu", torch.bfloat16):
            return clip_loss(image.float(), text, scale, group=group)

    compare(world, UNEVEN, loss=under_autocast, dtype=torch.bfloat16)


def forms_of_arguments(world):
    def strided(image, text, scale, group):
        spaced = text.repeat_interleave(2, dim=1)[:, ::2]
        return clip_loss(image.T.contiguous().T, spaced, scale.double()[None], group=group)

    compare(world, UNEVEN, loss=strided)
    whole = features(6)
    for trained in range(3):
        reference = leaves(*whole, torch.tensor(3.0))
        dense_loss(*reference).backward()
        own = [*whole.chunk(3, dim=1)[world.rank()], torch.tensor(3.0) if trained == 2 else 3.0]
        [own[trained]] = leaves(own[trained])
        clip_loss(*own, group=world).backward()
        expected = reference[trained].grad
        expected = expected if trained == 2 else 3 * expected.chunk(3)[world.rank()]
        assert_close(own[trained].grad, expected)
    for mode in [torch.no_grad, torch.inference_mode]:
        with mode():
            loss = clip_loss(*own, group=world)
        assert_close(loss, dense_loss(*whole, 3))
        assert not loss.requires_grad


def uses_of_autograd(world):
    for reentrant in [False, True]:

        def recomputed(*tensors, group, reentrant=reentrant):
            return checkpoint(
                lambda *t: clip_loss(*t, group=group) * 1, *tensors, use_reentrant=reentrant
            )

        compare(world, UNEVEN, loss=recomputed)

    def after_other_passes(*tensors, group):
        loss = clip_loss(*tensors, group=group)
        clip_loss(*leaves(*features(3, seed=1)), 2.0, group=group).backward()
        torch.autograd.grad(loss, tensors, retain_graph=True)
        return loss

    compare(world, UNEVEN, loss=after_other_passes)


def compiled(world):
    loss = torch.compile(clip_loss, fullgraph=True, backend="aot_eager")
    for sizes in [UNEVEN, [4, 3, 2]]:
        compare(world, sizes, loss=loss, weights=[1.0, 2.0, 4.0])
    whole = features(6)
    for scale in [2.0, 3.5, 4.25]:
        own = whole.chunk(3, dim=1)[world.rank()]
        assert_close(loss(*own, scale, group=world), dense_loss(*whole, scale))
    torch.library.opcheck(
        torch.ops.plait.clip_loss.default,
        (*leaves(*whole, torch.ones(1)), [True] * 3, ""),
        test_utils=["test_schema", "test_autograd_registration", "test_faketensor"],
    )


def beside_other_traffic(world):
    pair = dist.new_group([0, 2])
    if world.rank() == 1:
        with CHECK.assertRaisesRegex(ValueError, "that has this rank"):
            clip_loss(*features(2), 1.0, group=pair)
    else:
        compare(pair, [3, 4])
    sums = [torch.ones(100_000) for _ in range(8)]
    reductions = [dist.all_reduce(term, async_op=True) for term in sums]
    torch.set_num_threads(1 + world.rank() % 2)
    compare(world, [300, 500, 400])
    torch.set_num_threads(1)
    for reduction, term in zip(reductions, sums, strict=True):
        reduction.wait()
        assert (term == 3).all()


def disagreements(world):
    image, text = leaves(*features(4))
    good = image, text, 2.0
    for message, bad in {
        "width: rank 0 has 6, but rank 1 has 5": (image[:, :5], text[:, :5], 2.0),
        "dtype: rank 0 has torch.float32, but rank 1 has torch.float16": (
            image.half(),
            text.half(),
            2.0,
        ),
        "logit_scale: rank 0 has 2.0, but rank 1 has 2.5": (image, text, 2.5),
        "need: rank 0 has image_features, text_features, but rank 1 has none": (
            image.detach(),
            text.detach(),
            2.0,
        ),
        r"rank 1: .* one shape .* not \[4, 6\] and \[3, 6\]": (image, text[:3], 2.0),
        r"rank 1: .* one shape .* not \[\] and \[\]": (image[0, 0], text[0, 0], 2.0),
        "rank 1: .* not torch.float64": (image.double(), text.double(), 2.0),
        "rank 1: .* not torch.float32 and torch.float16": (image, text.half(), 2.0),
        "rank 1: logit_scale must be one real number": (image, text, torch.ones(4)),
        "rank 1: text_features must be a tensor, not NoneType": (image, None, 2.0),
        "rank 1: image_features must be dense": (image.to_sparse(), text, 2.0),
        "rank 1: text_features is a meta tensor": (image, text.to("meta"), 2.0),
    }.items():
        with CHECK.assertRaisesRegex(ValueError, message):
            clip_loss(*(bad if world.rank() == 1 else good), group=world)
        compare(world, UNEVEN)
    loss = clip_loss(*good, group=world)
    with CHECK.assertRaisesRegex(ValueError, "rank 0 has backward, but rank 2 has forward"):
        clip_loss(*good, group=world) if world.rank() == 2 else loss.backward()
    compare(world, UNEVEN)


def interrupt_in(seconds):
    threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT]).start()


def interrupted_run(world):
    endless = torch.ones(400_000, 4)
    dist.barrier()
    if world.rank() == 1:
        interrupt_in(0.5)
        expected = CHECK.assertRaises(KeyboardInterrupt)
    else:
        expected = CHECK.assertRaisesRegex(Exception, "rank 1: .*cancelled")
    with expected:
        clip_loss(endless, endless, 1.0, group=world)
    compare(world, UNEVEN)


def changing_sizes(world):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    whole = torch.ones(500, 8)
    for pairs in range(500, 0, -1):
        if pairs == 350:
            before = resident()
        clip_loss(*leaves(whole[:pairs], whole[:pairs]), 1.0).backward()
    assert resident() - before < 2 << 20


def made_again(world):
    pair = dist.new_group([0, 1, 2])
    threads = threading.active_count()
    compare(pair, UNEVEN)
    dist.destroy_process_group(pair)
    with CHECK.assertRaisesRegex(ValueError, "has been destroyed"):
        compare(pair, UNEVEN)
    del pair
    gc.collect()
    assert threading.active_count() <= threads


def without_gloo(rank, store):
    # Like NCCL, this backend carries none of the host's messages.
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    for backend in ["fake", "gloo", "fake"]:
        dist.init_process_group(backend, store=store, rank=rank, world_size=3)
        compare(dist.group.WORLD, UNEVEN)
        dist.destroy_process_group()


def start(rank, store, timeout=60):
    timeout = datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3, timeout=timeout)
    return dist.group.WORLD


def death(rank, store):
    world = start(rank, store)
    compare(world, UNEVEN)
    dist.barrier()
    if rank == 2:
        os._exit(0)
    for message in ["a connection failed", "can no longer work together"]:
        with CHECK.assertRaisesRegex(RuntimeError, message):
            compare(world, UNEVEN)


def absence(rank, store):
    world = start(rank, store)
    hasty = dist.new_group([0, 1, 2])
    hasty._get_backend(torch.device("cpu")).options._timeout = datetime.timedelta(seconds=1)
    compare(world, UNEVEN)
    if rank < 2:
        for message in ["rank 2 did not answer", "can no longer work together"]:
            with CHECK.assertRaisesRegex(RuntimeError, message):
                compare(hasty, UNEVEN)
        interrupt_in(0.2)
        with CHECK.assertRaises(KeyboardInterrupt):
            compare(world, UNEVEN)
    # The caller's groups still work. The ranks then exit, with Plait's messages in flight.
    dist.barrier()
    dist.barrier(hasty)
    time.sleep(0.2 * rank)


def in_one_group(rank, store):
    world = start(rank, store)
    for case in [
        ten_ddp_steps,
        ten_fsdp_steps,
        sizes_dtypes_and_weights,
        mixed_precision,
        forms_of_arguments,
        uses_of_autograd,
        compiled,
        beside_other_traffic,
        disagreements,
        interrupted_run,
        made_again,
    ]:
        case(world)
    if rank == 0:
        changing_sizes(world)


def be_rank(body, rank, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    body(rank, dist.FileStore(f"{folder}/store"))
    ctypes.pythonapi.Py_Exit(0)  # Unlike the usual end of a child, this finalises the interpreter.


class ThreeRanksTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        cls.context = multiprocessing.get_context("forkserver")
        cls.context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])

    def run_ranks(self, body):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        ranks = [self.context.Process(target=be_rank, args=(body, r, folder)) for r in range(3)]
        for rank in ranks:
            rank.start()
            self.addCleanup(rank.kill)
        for rank in ranks:
            rank.join(timeout=120)
        self.assertEqual([rank.exitcode for rank in ranks], [0, 0, 0])

    def test_ranks_match_one_process_and_hear_of_disagreements(self):
        self.run_ranks(in_one_group)

    def test_a_group_without_gloo_works_and_can_be_made_again(self):
        self.run_ranks(without_gloo)

    def test_the_death_of_a_rank_is_an_error(self):
        self.run_ranks(death)

    def test_a_timeout_or_ctrl_c_ends_the_wait_for_a_rank(self):
        self.run_ranks(absence)


if __name__ == "__main__":
    unittest.main()
