"""Training jobs with a switch for each change, for plan_errors.py. Their weights are random.

    python benchmarks/plan_jobs.py NAME [--batch N] [--length N] [--limit BYTES] [--change NAME]...

With no GPU the models are smaller. The last line of output is the peak of allocated bytes.
"""

import argparse
import os
import tempfile
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

IS_GPU = os.path.exists("/dev/nvidiactl")  # without starting CUDA, since jobs are forked
DEVICE = "cuda" if IS_GPU else "cpu"
LIVE = ("checkpointing", "autocast", "bf16 weights", "fused optimizer")
CHANGES = (*LIVE, "8-bit optimizer", "chunked loss")
JOBS = {}


class Job(NamedTuple):
    train: object
    description: str
    batch: int
    length: int | None


def job(description, batch, length=None):
    def register(train):
        JOBS[train.__name__] = Job(train, description, batch, length)
        return train

    return register


def sized(on_a_gpu, on_the_cpu):
    return on_a_gpu if IS_GPU else on_the_cpu


class EightBitOptimizer(torch.optim.Optimizer):
    """Holds a byte for each element of each moment, as bitsandbytes does. It hardly learns."""

    def __init__(self, weights, moments):
        super().__init__(weights, {"lr": 1e-5})
        self.moments = moments

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for weight in (w for group in self.param_groups for w in group["params"]):
            if weight.grad is not None:
                for name in range(self.moments) - self.state[weight].keys():
                    self.state[weight][name] = torch.zeros_like(weight, dtype=torch.uint8)
                weight.add_(weight.grad, alpha=-1e-5)
        return loss


def optimizer_for(model, o, kind=torch.optim.AdamW, **settings):
    if "8-bit optimizer" in o.change:
        return EightBitOptimizer(model.parameters(), 2 if kind is torch.optim.AdamW else 1)
    return kind(
        model.parameters(), lr=1e-5, fused="fused optimizer" in o.change or None, **settings
    )


def checkpoint_each(blocks, o):
    for block in blocks if "checkpointing" in o.change else ():
        block.forward = lambda *args, call=block.forward: checkpoint(
            call, *args, use_reentrant=False
        )


def chunked_loss(head, hidden, labels):
    def head_and_loss(part, part_labels):
        return cross_entropy(head(part).float(), part_labels, reduction="sum")

    parts = zip(hidden.flatten(0, 1).chunk(8), labels.flatten().chunk(8), strict=True)
    losses = [checkpoint(head_and_loss, *part, use_reentrant=False) for part in parts]
    return sum(losses) / labels.numel()


def dtype_of(o):
    return torch.bfloat16 if "bf16 weights" in o.change else torch.float32


def loader_of(sample, o, **settings):
    return DataLoader([sample] * o.batch * o.steps, o.batch, **settings)


def loop(model, loader, loss_of, o, optimizer=None):
    model.to(DEVICE, dtype_of(o)).train()
    optimizer = optimizer() if optimizer else optimizer_for(model, o)
    for batch in loader:
        batch = [t.to(DEVICE, dtype_of(o) if t.is_floating_point() else None) for t in batch]
        with torch.autocast(DEVICE, torch.bfloat16) if "autocast" in o.change else nullcontext():
            loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@job("GPT-2 under the Trainer, with accumulation and varying padding", 4, sized(256, 48))
def gpt2(o):
    import transformers

    config = transformers.GPT2Config(
        n_layer=sized(6, 2), n_embd=sized(512, 64), n_head=8, vocab_size=sized(32000, 3000)
    )
    config.use_cache = False
    model = transformers.GPT2LMHeadModel(config).to(dtype_of(o))

    def collate(lengths):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        tokens = torch.randint(1, 2000, mask.shape) * mask
        labels = tokens.masked_fill(~mask, -100)
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}

    class Trainer(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return None

        def compute_loss(self, model, inputs, **more):
            if "chunked loss" not in o.change:
                return super().compute_loss(model, inputs, **more)
            labels = inputs.pop("labels").roll(-1, 1)
            with torch.autocast(DEVICE, torch.bfloat16, enabled="autocast" in o.change):
                return chunked_loss(model.lm_head, model.transformer(**inputs)[0], labels)

    longest = [o.length * eighths // 8 for eighths in (6, 7, 8, 8)] * o.steps
    lengths = [most - (row % 4) * most // 8 for most in longest for row in range(o.batch)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=o.batch,
            gradient_accumulation_steps=2,
            max_steps=o.steps,
            gradient_checkpointing="checkpointing" in o.change,
            bf16="autocast" in o.change,
            use_cpu=not IS_GPU,
            save_strategy="no",
            report_to=[],
            remove_unused_columns=False,
        )
        optimizers = optimizer_for(model.to(DEVICE), o), None
        Trainer(model, arguments, collate, lengths, optimizers=optimizers).train()


@job("T5, an encoder-decoder", 8, sized(128, 48))
def t5(o):
    import transformers

    sizes = sized({}, {"d_model": 64, "d_ff": 256, "d_kv": 8, "num_layers": 2, "vocab_size": 3000})
    config = transformers.T5Config(decoder_start_token_id=0, use_cache=False, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    if "checkpointing" in o.change:
        model.gradient_checkpointing_enable()

    def loss_of(tokens, labels):
        if "chunked loss" not in o.change:
            return model(tokens, labels=labels).loss
        encoded = model.encoder(tokens)[0]
        hidden = model.decoder(model._shift_right(labels), encoder_hidden_states=encoded)[0]
        return chunked_loss(model.lm_head, hidden, labels)

    sample = torch.randint(1, 2000, (o.length,)), torch.randint(1, 2000, (o.length // 2,))
    loop(model, loader_of(sample, o), loss_of, o)


@job("BERT, with eager attention", 8, sized(128, 48))
def bert(o):
    import transformers

    config = transformers.BertConfig(
        num_hidden_layers=sized(6, 2),
        hidden_size=sized(512, 64),
        intermediate_size=sized(2048, 256),
        num_attention_heads=8,
        vocab_size=sized(30522, 3000),
        attn_implementation="eager",
    )
    model = transformers.BertForMaskedLM(config)
    if "checkpointing" in o.change:
        model.gradient_checkpointing_enable()

    def loss_of(tokens):
        if "chunked loss" in o.change:
            return chunked_loss(model.cls, model.bert(tokens)[0], tokens)
        return model(tokens, labels=tokens).loss

    loop(model, loader_of((torch.randint(2000, (o.length,)),), o), loss_of, o)


class DoubleConvolution(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(
            *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True)),
            *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True)),
        )


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        widths = [width << level for level in range(5)]
        self.down = nn.ModuleList(map(DoubleConvolution, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(DoubleConvolution(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, 4, 1)

    def forward(self, x):
        skips = []
        for level, block in enumerate(self.down):
            skips.append(x := block(nn.functional.max_pool2d(x, 2) if level else x))
        skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


@job("U-Net", 8)
def unet(o):
    model, side = UNet(sized(32, 8)), sized(256, 64)
    checkpoint_each([*model.down, *model.up], o)
    sample = torch.randn(3, side, side), torch.randint(4, (side, side))
    loop(model, loader_of(sample, o), lambda images, masks: cross_entropy(model(images), masks), o)


@job("ConvNeXt, with SGD", sized(16, 4))
def convnext(o):
    import torchvision

    model, side = torchvision.models.convnext_tiny(), sized(224, 64)
    checkpoint_each([m for m in model.modules() if type(m).__name__ == "CNBlock"], o)
    loader = loader_of((torch.randn(3, side, side), 1), o)

    def optimizer():
        return optimizer_for(model, o, torch.optim.SGD, momentum=0.9)

    loop(model, loader, lambda images, labels: cross_entropy(model(images), labels), o, optimizer)


@job("ViT under Lightning", 16)
def vit(o):
    import lightning
    import torchvision
    from lightning.pytorch.plugins.environments import LightningEnvironment

    side, width = sized(224, 64), sized(384, 64)

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torchvision.models.VisionTransformer(
                side, 16, sized(12, 3), 4, width, 4 * width
            )
            checkpoint_each(self.net.encoder.layers, o)

        def training_step(self, batch):
            return cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer_for(self, o)

    precision = "bf16-mixed" if "autocast" in o.change else "32-true"
    trainer = lightning.Trainer(
        devices=1,
        max_epochs=1,
        precision="bf16-true" if "bf16 weights" in o.change else precision,
        barebones=True,
        plugins=[LightningEnvironment()],
    )
    trainer.fit(Classifier(), loader_of((torch.randn(3, side, side), 1), o))


class DecoderBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mix, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.mix(self.norm(x)).unflatten(-1, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


@job("A decoder under torch.compile", 16, sized(256, 48))
def compiled(o):
    width, vocabulary = sized((512, 8000), (64, 1000))
    blocks = [DecoderBlock(width) for _ in range(sized(3, 2))]
    body, head = (
        nn.Sequential(nn.Embedding(vocabulary, width), *blocks),
        nn.Linear(width, vocabulary),
    )
    checkpoint_each(blocks, o)
    is_chunked = "chunked loss" in o.change
    model = nn.Sequential(body, head)
    forward = torch.compile(body if is_chunked else model)

    def loss_of(tokens):
        if is_chunked:
            return chunked_loss(head, forward(tokens), tokens)
        return cross_entropy(forward(tokens).flatten(0, 1), tokens.flatten())

    loop(model, loader_of((torch.randint(vocabulary, (o.length,)),), o), loss_of, o)


def run(arguments=None):
    """Gives the peak."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=JOBS)
    parser.add_argument("--change", choices=CHANGES, action="append", default=[])
    parser.add_argument("--steps", type=int, default=100)
    for number in ("--batch", "--length", "--limit"):
        parser.add_argument(number, type=int)
    o = parser.parse_args(arguments)
    chosen = JOBS[o.name]
    o.batch, o.length = o.batch or chosen.batch, o.length or chosen.length
    if not IS_GPU:
        import memwatch

        memwatch.snapshot("cpu")
        chosen.train(o)
        return memwatch.snapshot("cpu").peak_allocated_bytes
    if o.limit:
        torch.cuda.set_per_process_memory_fraction(o.limit / torch.cuda.mem_get_info()[1])
    chosen.train(o)
    return torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    print(run(), flush=True)
    os._exit(0)  # the seconds that an exit takes are no part of a start-up
