"""Small but real training tasks in torch, on data that every machine has."""

import collections
import copy
import dataclasses
import functools
import itertools
import re
import string
import sysconfig
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import nn

VOCABULARY = 1024


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model, and its loss on a batch drawn from the training or the validation data."""

    model: Callable[[], nn.Module]
    loss: Callable[[nn.Module, torch.Generator, bool], torch.Tensor]


def draw(size: int, rng: torch.Generator, validation: bool, count: int) -> torch.Tensor:
    """Random indices under `size`. Every tenth is kept for validation."""
    allowed = torch.nonzero((torch.arange(size) % 10 == 0) == validation)[:, 0]
    return allowed[torch.randint(len(allowed), (count,), generator=rng)]


def windows(tokens: torch.Tensor, rng: torch.Generator, validation: bool, count: int, length: int) -> torch.Tensor:
    """Random runs of tokens, each within one stretch of 1,024."""
    stretches = tokens[: len(tokens) // 1024 * 1024].view(-1, 1024)
    rows = draw(len(stretches), rng, validation, count)[:, None]
    return stretches[rows, torch.randint(1024 - length, (count, 1), generator=rng) + torch.arange(length)]


@functools.cache
def source_tokens() -> torch.Tensor:
    """The standard library's top-level modules as words and signs. Rare words share the last token."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = re.findall(r"[a-z]+|\S|\n", "".join(f.read_text("utf-8") for f in files).lower())
    ids = {word: i for i, (word, _) in enumerate(collections.Counter(words).most_common(VOCABULARY - 1))}
    return torch.tensor([ids.get(word, VOCABULARY - 1) for word in words])


class Block(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, width: int, length: int, layers: int = 2):
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.position.weight[: tokens.shape[1]])))


def next_token_loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def pretraining(batch: int, length: int, width: int) -> Workload:
    """A two-layer transformer, from scratch, on Python's standard library."""

    def loss(model, rng, validation):
        tokens = windows(source_tokens(), rng, validation, batch, length + 1)
        return next_token_loss(model(tokens[:, :-1]), tokens)

    return Workload(lambda: Transformer(width, length), loss)


@functools.cache
def installed_source(size: int) -> torch.Tensor:
    """So many bytes of the Python files that are installed, in a fixed order. torch and JAX alone have 100M."""
    folders = dict.fromkeys(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
    text = bytearray()
    for file in (file for folder in folders for file in sorted(Path(folder).rglob("*.py"))):
        text += file.read_bytes()
        if len(text) >= size:
            return torch.frombuffer(text, dtype=torch.uint8)[:size]
    raise ValueError(f"Only {len(text):,} bytes of Python are installed, and the run needs {size:,}.")


def byte_pretraining(batch: int, length: int, width: int, layers: int, size: int) -> Workload:
    """A transformer from scratch on installed source code, a byte to a token, with products in bfloat16."""

    def loss(model, rng, validation):
        tokens = windows(installed_source(size), rng, validation, batch, length + 1).to(model.head.weight.device).long()
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return next_token_loss(model(tokens[:, :-1]), tokens)

    return Workload(lambda: Transformer(width, length, layers), loss)


@functools.cache
def manual_tokens() -> torch.Tensor:
    """Python's reference manual in GPT-2's tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    paragraphs = dict.fromkeys(" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    return torch.tensor(tokenizer("\n".join(paragraphs), verbose=False)["input_ids"])


def distilgpt2() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def finetuning(batch: int, length: int) -> Workload:
    """All of distilgpt2, without dropout, on Python's reference manual."""

    def loss(model, rng, validation):
        tokens = windows(manual_tokens(), rng, validation, batch, length + 1)
        return next_token_loss(model(tokens[:, :-1]).logits, tokens)

    return Workload(distilgpt2, loss)


class LastBlock(nn.Module):
    """The top of distilgpt2, with a frozen head over the given tokens."""

    def __init__(self, whole: nn.Module, vocabulary: torch.Tensor):
        super().__init__()
        self.block, self.norm = whole.transformer.h[-1], whole.transformer.ln_f
        self.register_buffer("head", whole.lm_head.weight.detach()[vocabulary])

    def forward(self, hidden):
        return self.norm(self.block(hidden)) @ self.head.T


@functools.cache
def below_last_block() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """distilgpt2's top, and for 400 runs of the manual its inputs and the tokens."""
    whole, tokens = distilgpt2(), manual_tokens()[: 400 * 65].view(400, 65)
    with torch.no_grad():
        hidden = [whole.transformer(x[:, :-1], output_hidden_states=True).hidden_states[-2] for x in tokens.split(20)]
    vocabulary, tokens = tokens.unique(return_inverse=True)
    return LastBlock(whole, vocabulary), torch.cat(hidden), tokens


def last_block_finetuning(batch: int) -> Workload:
    """Only distilgpt2's last block, over the tokens that occur: cheap enough to repeat with slow optimizers."""

    def loss(model, rng, validation):
        _, hidden, tokens = below_last_block()
        rows = draw(len(tokens), rng, validation, batch)
        return next_token_loss(model(hidden[rows]), tokens[rows])

    return Workload(lambda: copy.deepcopy(below_last_block()[0]), loss)


GLYPHS = string.ascii_uppercase + string.digits


@functools.cache
def glyph_images() -> torch.Tensor:
    """Each letter and digit in each of Matplotlib's DejaVu and STIX text fonts."""
    folder = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    fonts = sorted(f for f in folder.glob("*.ttf") if re.match("DejaVu(?!.*Display)|STIXGeneral", f.name))
    images = []
    for font in fonts:
        for glyph in GLYPHS:
            image = Image.new("L", (16, 16))
            ImageDraw.Draw(image).text((8, 8), glyph, 255, ImageFont.truetype(font, 14), anchor="mm")
            images.append(np.asarray(image, np.float32) / 255)
    return torch.from_numpy(np.stack(images))[:, None]


def convolutional_network() -> nn.Module:
    layers = []
    for inputs, outputs, stride in [(1, 32, 1), (32, 64, 2), (64, 128, 2)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(8, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, len(GLYPHS)))


def glyph_recognition(batch: int) -> Workload:
    """A convolutional network on glyphs. Every image is distorted and noised afresh, so none is seen twice."""

    def loss(model, rng, validation):
        rows = torch.randint(len(glyph_images()), (batch,), generator=rng)
        images = glyph_images()[rows]
        warp = torch.eye(2, 3) + 0.12 * torch.randn(batch, 2, 3, generator=rng)
        images = F.grid_sample(images, F.affine_grid(warp, images.shape, align_corners=False), align_corners=False)
        return F.cross_entropy(model(images + 0.15 * torch.randn(images.shape, generator=rng)), rows % len(GLYPHS))

    return Workload(convolutional_network, loss)


def autoencoder() -> nn.Module:
    sizes = [256, 128, 32, 128, 256]
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def glyph_compression() -> Workload:
    """An autoencoder on all the glyphs at every step. With no noise to average, momentum is there for speed alone.

    The loss is on the same glyphs, so it measures the optimizer and says nothing of generalisation.
    """

    def loss(model, rng, validation):
        return 100 * F.mse_loss(model(glyph_images()), glyph_images().flatten(1))

    return Workload(autoencoder, loss)
