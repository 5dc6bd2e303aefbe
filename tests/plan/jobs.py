"""Small jobs of many shapes: `jobs.py NAME [SETTING=VALUE...]`. Each ends by printing its peak."""

import os
import shutil
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

VOCABULARY = 500


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        scores = x @ x.mT
        return x + self.down(self.up(scores.softmax(-1) @ x).relu())


def decoder(width=16, depth=3):
    blocks = (Block(width) for _ in range(depth))
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY))


def loss_of(model, tokens):
    return cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def chunked_loss_of(model, tokens):
    def head_and_loss(hidden, labels):
        return cross_entropy(model[-1](hidden), labels)

    parts = zip(model[:-1](tokens).flatten(0, 1).chunk(8), tokens.flatten().chunk(8), strict=True)
    return sum(checkpoint(head_and_loss, *part, use_reentrant=False) for part in parts)


def checkpoint_blocks(model):
    for block in model[1:-1]:
        block.forward = lambda x, call=block.forward: checkpoint(call, x, use_reentrant=False)


def tokens_of(batch, length, steps=3):
    return DataLoader(torch.randint(VOCABULARY, (batch * steps, length)).unbind(), batch)


def pad(lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(VOCABULARY, mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens}


def saver(batch=6):
    """It accumulates, pads, evaluates, has a worker, and saves in every way at every step."""
    from safetensors.torch import load_file, save_file

    out, model = Path("out"), decoder()
    out.mkdir(exist_ok=True)
    scripted = torch.jit.script(nn.Tanh()) if hasattr(torch.jit, "script") else None  # before 2.16
    optimizer = torch.optim.AdamW(model.parameters())
    lengths = [most - row for most in (40, 50, 45, 80) for row in range(batch)]
    with open(out / "log.txt", "w") as log:
        for number, inputs in enumerate(DataLoader(lengths, batch, collate_fn=pad, num_workers=1)):
            loss_of(model, inputs["input_ids"]).backward()
            if number % 2 == 0:
                continue
            optimizer.step(), optimizer.zero_grad()
            print(number, file=log, flush=True)
            torch.save(model.state_dict(), out / "last.tmp")
            os.replace(out / "last.tmp", out / "last.pt")
            assert torch.load(out / "last.pt").keys() == model.state_dict().keys()
            shutil.rmtree(out / "best", ignore_errors=True)
            (out / "best").mkdir()
            save_file(model.state_dict(), out / "best/model.safetensors")
            assert load_file(out / "best/model.safetensors")
            if scripted is not None:
                torch.jit.save(scripted, out / "scripted.pt")
            with torch.no_grad():
                assert [len(model(x)) for x in tokens_of(1, 9, steps=2)] == [1, 1]


def trainer(batch=4, checkpointing=False):
    import peft
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, use_cache=False, **sizes
    )
    lora = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=batch,
        max_steps=2,
        save_steps=1,
        save_total_limit=1,
        gradient_checkpointing=checkpointing,
        use_cpu=True,
        remove_unused_columns=False,
    )
    transformers.Trainer(model, arguments, pad, [40] * 2 * batch).train()


def accumulating(batch=8):
    model = decoder()
    optimizer = torch.optim.Adam(model.parameters())
    for number, tokens in enumerate(tokens_of(batch, 40, steps=4)):
        loss_of(model, tokens).backward()
        if number % 2:
            optimizer.step(), optimizer.zero_grad()


def lightning(batch=8):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = decoder()

        def training_step(self, tokens):
            self.log("step", 1.0)
            return loss_of(self.model, tokens)

        def validation_step(self, tokens):
            self.model(tokens)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saving = lightning.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=1)
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        logger=lightning.pytorch.loggers.CSVLogger("out"),
        log_every_n_steps=1,
        callbacks=[saving],
    ).fit(Module(), tokens_of(batch, 40, steps=5), tokens_of(2, 40))


def ranks(is_sharded=False):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    model = decoder(width=128, depth=6)
    if is_sharded:
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for module in (*model[1:-1], model):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for tokens in tokens_of(4, 32):
        (loss := loss_of(model, tokens)).backward()
        optimizer.step(), optimizer.zero_grad()
        torch.distributed.all_reduce(loss.detach())
    # Or Gloo's thread may free its last tensor as Python exits, which aborts the process.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def brief(batch=32):
    """It takes too few steps for one start to be enough, and peeks at its data first."""
    loader = DataLoader([(torch.ones(64).double(), "a name")] * batch, batch)
    model = nn.Linear(next(iter(loader))[0].shape[1], 512).double()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(5):
        inputs, names = next(iter(loader))
        assert len(names) == len(inputs)
        model(inputs).tanh().sum().backward()
        optimizer.step(), optimizer.zero_grad()


def irregular(batch=16):
    """It resumes, updates one model at every third batch, and evaluates in two awkward ways."""
    generator = nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 8)).double()
    critic = nn.Linear(8, 1).double()
    rare, frequent = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    training, validation = (DataLoader(torch.ones(n, 8).double(), batch) for n in (8000, 64))
    for number, rows in enumerate(training):
        if number < 400:
            continue
        with torch.no_grad():
            if number % 17 == 0:
                critic(next(iter(validation)))
            made = generator(rows)
        frequent.zero_grad(), critic(made).sum().backward(), frequent.step()
        if number % 3 == 0:
            rare.zero_grad(), critic(generator(rows)).sum().backward(), rare.step()
        if number % 19 == 0:
            for others in training:
                critic(others)


def time_major(batch=6):
    """Its sampler does not say how large a batch is, and a batch's first axis is its length."""
    model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))
    optimizer = torch.optim.Adam(model.parameters())
    rows = torch.randint(VOCABULARY, (batch, 60)).unbind()
    batches = [[*range(batch - 1)], *[[*range(batch)]] * 3]
    stack = nn.utils.rnn.pad_sequence
    for tokens in DataLoader(rows, batch_sampler=batches, collate_fn=stack, num_workers=1):
        loss_of(model, tokens).backward()
        optimizer.step(), optimizer.zero_grad()


def joined(batch=4):
    """Its samples of 40 tokens become one row, as under a flattening collator."""
    model = decoder()
    optimizer = torch.optim.Adam(model.parameters())
    rows = torch.randint(VOCABULARY, (3 * batch, 40)).unbind()
    for tokens in DataLoader(rows, batch, collate_fn=lambda rows: torch.cat(rows)[None]):
        loss_of(model, tokens).backward()
        optimizer.step(), optimizer.zero_grad()


def skipping():
    model = nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model.parameters())
    while True:
        for rows in DataLoader(torch.ones(650, 8), 32):
            if len(rows) == 32:
                model(rows).sum().backward()
                optimizer.step()


def no_loader():
    model = decoder()
    optimizer = torch.optim.Adam(model.parameters())
    while True:
        loss_of(model, torch.randint(VOCABULARY, (4, 32))).backward()
        optimizer.step(), optimizer.zero_grad()


class Scale(nn.Module):
    """It has no matmul, of which the stand-in has few kinds."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1024, 1024, dtype=torch.float64))

    def forward(self, x):
        return (x * self.weight.sum(0)).tanh()


def limited(mib, batch=24):
    torch.cuda.set_per_process_memory_fraction((mib << 20) / torch.cuda.mem_get_info()[1])
    model = nn.Sequential(*(Scale() for _ in range(8)))
    model.cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for inputs in DataLoader([torch.ones(48, 1024).double()] * batch * 3, batch):
        model(inputs.cuda()).sum().backward()
        optimizer.step(), optimizer.zero_grad()


if __name__ == "__main__":
    import memwatch

    settings = {name: int(value) for name, value in (each.split("=") for each in sys.argv[2:])}
    torch.set_num_threads(1)
    memwatch.snapshot()
    globals()[sys.argv[1]](**settings)
    print("\npeak", memwatch.snapshot().peak_allocated_bytes)
