"""Teaches two towers to match pictures with captions: torchrun --nproc-per-node 2 two_towers.py"""

import itertools

import plait.torch
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn.functional import normalize
from torch.nn.parallel import DistributedDataParallel

COLOURS = {"red": [1, 0, 0], "green": [0, 1, 0], "blue": [0, 0, 1], "yellow": [1, 1, 0]}
SIZES = {"small": 2, "medium": 3, "large": 4}
CORNERS = {"top left": (0, 0), "top right": (0, 4), "bottom left": (4, 0), "bottom right": (4, 4)}
scenes = list(itertools.product(SIZES, COLOURS, CORNERS))
captions = [f"a {size} {colour} square at the {corner}" for size, colour, corner in scenes]
pictures = torch.zeros(len(scenes), 8, 8, 3)
for picture, (size, colour, corner) in zip(pictures, scenes, strict=True):
    (y, x), side = CORNERS[corner], SIZES[size]
    picture[y : y + side, x : x + side] = torch.tensor(COLOURS[colour])

words = sorted({"[UNK]", *" ".join(captions).split()})
tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
ids = torch.tensor([encoding.ids for encoding in tokenizer.compile().encode_batch(captions)])

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
layers = nn.Flatten(), nn.Linear(8 * 8 * 3, 64), nn.ReLU(), nn.Linear(64, 32)
image_tower = DistributedDataParallel(nn.Sequential(*layers))
text_tower = DistributedDataParallel(nn.EmbeddingBag(len(words), 32))
log_scale = nn.Parameter(torch.tensor(2.0))
optimiser = torch.optim.AdamW(
    [*image_tower.parameters(), *text_tower.parameters(), log_scale], 0.01
)

for step in range(1, 101):
    # Each rank has its own pairs, and the loss compares them with those of all ranks.
    own = pictures[rank::ranks]
    image = normalize(image_tower(own + 0.1 * torch.randn_like(own)))
    text = normalize(text_tower(ids[rank::ranks]))
    loss = plait.torch.clip_loss(image, text, log_scale.exp(), group=dist.group.WORLD)
    optimiser.zero_grad()
    torch.autograd.backward(loss)
    optimiser.step()
    if rank == 0 and step % 20 == 0:
        print(f"step {step:3}  loss {loss.item():.3f}")

with torch.no_grad():
    chosen = (image_tower(pictures) @ normalize(text_tower(ids)).T).argmax(dim=1)
if rank == 0:
    right = int((chosen == torch.arange(len(scenes))).sum())
    print(f"{right} of {len(scenes)} pictures get their own caption")
dist.destroy_process_group()
