"""Makes seeded training loops, half of them with a leak, and runs each until it is out of memory.

    python random_loops.py FIRST LAST    prints a line of JSON for each seed
    python random_loops.py SEED          prints that seed's program

At a random point the memory fraction drops to what the job has reserved, so any request may be the
one that fails. A healthy loop gets there after its first epoch: until an epoch's outputs have been
dropped once, nothing tells them from a leak.
"""

import io
import json
import os
import random
import sys
from contextlib import redirect_stderr, suppress
from textwrap import dedent, indent

PRELUDE = """
import collections, torch
from torch import nn

def rows(count=ROWS):
    tick()
    return torch.empty(count, 256, device="cuda")

def network(depth):
    layers = (each for _ in range(depth) for each in (nn.Linear(256, 256, bias=False), nn.Tanh()))
    model = nn.Sequential(*layers).cuda()
    model[-1].register_forward_pre_hook(lambda *_: tick())
    return model

class Attend(nn.Linear):
    def forward(self, token, past, layer):
        tick()
        past[layer] = torch.cat([past[layer], super().forward(token)])
        return token

class Decoder(nn.ModuleList):
    def forward(self, token, past):
        for layer, attend in enumerate(self):
            token = attend(token, past, layer)
        return token

class Store:
    items, buffer = [], None

def HELPER(terms):
    torch.stack(terms).sum().backward()

def apply(optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad(set_to_none=TO_NONE)

model, critics = network(DEPTH), [network(1), network(1)]
decoder = Decoder(Attend(256, 256, bias=False) for _ in range(3)).cuda()
weights, store, kept, by_step = [*model.parameters()], Store(), [], {}
recent, state, total, number = collections.deque(maxlen=3), rows(), 0, 0
store.buffer = rows(1)
"""

OPTIMIZERS = {
    "one": "optimizers = [torch.optim.SGD(weights, momentum=0.9)]",
    "two": "optimizers = [torch.optim.SGD(weights[:1]), torch.optim.Adam(weights[1:])]",
    "one for each weight": "optimizers = [torch.optim.SGD([each]) for each in weights]",
    "none": "optimizers = []",
}
# Each leaves a batch's result in `output`.
PASSES = {
    "plain": "output = model(rows())\noutput.mean().backward()",
    "accumulation": "for _ in range(4):\n output = model(rows())\n output.mean().backward()",
    "gathered": """
        terms = []
        for _ in range(9):
            output = model(rows())
            terms.append(output.mean())
        HELPER(terms)
    """,
    "summed": """
        loss = 0
        for _ in range(9):
            output = model(rows())
            loss = loss + output.mean()
        loss.backward()
    """,
    "unrolled": """
        output, outputs = rows(), []
        for _ in range(10 + 2 * epoch):
            output = model(output)
            outputs.append(output)
        sum(each.mean() for each in outputs).backward()
        del outputs
    """,
    "critics": """
        store.fake = output = model(rows())
        for critic, own in [*zip(critics, critics_optimizers)] * CRITIC_UPDATES:
            critic(store.fake.detach()).mean().backward()
            apply([own])
        sum(critic(store.fake).mean() for critic in critics).backward()
    """,
}
KEEPING = {
    "nothing": "pass",
    "the epoch's outputs": "epochs_outputs.append(output.detach())",
    "a ring": "recent.append(output.detach())",
    "a ring by key": "by_step[number % 4] = output.detach()",
    "a buffer for the epoch": "joined = torch.cat([joined, output.detach()])",
}
BETWEEN_EPOCHS = {
    "nothing": "pass",
    "evaluation": """
        model.eval()
        with torch.no_grad():
            predictions = []
            for _ in range(12):
                predictions.append(model(rows()))
        del predictions
        model.train()
    """,
    "generation": """
        with torch.no_grad():
            past = [rows(0) for _ in decoder]
            for _ in range(random.randrange(20, 60)):
                decoder(rows(ROWS // 8), past)
        del past
    """,
}
# The first is in each step, and the second after each epoch.
LEAKS = {
    "a list": ("kept.append(output.detach())", "pass"),
    "a dict": ("by_step[f'step {number}'] = output.detach().clone()", "pass"),
    "an attribute": ("store.items.append({'output': output.detach()})", "pass"),
    "every third step": ("if number % 3 == 0: kept.append(rows(3 * ROWS))", "pass"),
    "a joined buffer": ("store.buffer = torch.cat([store.buffer, output.detach()])", "pass"),
    "a larger buffer": ("store.buffer = rows(number * ROWS)", "pass"),
    "graphs": ("kept.append(critics[0](rows()).mean())", "pass"),
    "a sum of graphs": ("total = total + critics[0](rows()).mean()", "pass"),
    "a carried graph": ("state = critics[1](state)", "pass"),
    "evaluation's outputs": (
        "pass",
        "with torch.no_grad():\n for _ in range(10): kept.append(model(rows()))",
    ),
}

LOOP = """
{optimizers}
critics_optimizers = [torch.optim.SGD(each.parameters()) for each in critics]
for epoch in range(20):
    epochs_outputs, joined = [], rows(0)
    begin(epoch)
    for _ in range({steps}):
        number += 1
{passes}
        apply(optimizers)
        {keeping}
        {leak_in_step}
{between}
{leak_after_epoch}
"""


def make_program(seed):
    choose = random.Random(seed).choice
    tables = {
        "optimizers": OPTIMIZERS,
        "passes": PASSES,
        "keeping": KEEPING,
        "between": BETWEEN_EPOCHS,
    }
    choices = {name: choose([*table]) for name, table in tables.items()}
    parts = {name: dedent(tables[name][choice]).strip() for name, choice in choices.items()}
    choices["leak"] = [*LEAKS][seed // 2 % len(LEAKS)] if seed % 2 else None
    in_step, after_epoch = LEAKS.get(choices["leak"], ("pass", "pass"))
    loop = LOOP.format(
        **parts
        | {
            "passes": indent(parts["passes"], 8 * " "),
            "between": indent(parts["between"], 4 * " "),
        },
        steps=choose([6, 9, 12]),
        leak_in_step=in_step,
        leak_after_epoch=indent(after_epoch, 4 * " "),
    )
    source = PRELUDE + loop
    if choose([False, True]):
        source = f"def main():\n{indent(source, 4 * ' ')}\nmain()"
    for name, values in {
        "ROWS": [2048, 3072],
        "DEPTH": [2, 3],
        "TO_NONE": [True, False],
        "CRITIC_UPDATES": [1, 3],
        "HELPER": ["learn", "finish", "backward"],
    }.items():
        source = source.replace(name, str(choose(values)))
    return source, choices


def verdict_on(seed):
    import torch

    source, choices = make_program(seed)
    random.seed(seed)
    tight_epoch = random.randrange(4, 7) if choices["leak"] else random.randrange(1, 4)
    ticks = {"all": 0, "last": None}

    def begin(epoch):
        if epoch == tight_epoch:
            ticks["last"] = ticks["all"] + random.randrange(1, ticks["all"] // epoch)

    def tick():
        ticks["all"] += 1
        if ticks["last"] and ticks["all"] >= ticks["last"]:
            torch.cuda.empty_cache()
            share = torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(share)

    variables = vars(sys.modules["__main__"])
    variables.update(begin=begin, tick=tick)
    with redirect_stderr(io.StringIO()) as said, suppress(torch.OutOfMemoryError):
        exec(compile(source, f"/loop{seed}.py", "exec"), variables)
    verdict = said.getvalue().partition("Verdict: ")[2]
    return {"seed": seed, **choices, "verdict": verdict.partition(".")[0], "text": said.getvalue()}


if __name__ == "__main__" and len(sys.argv) == 2:
    print(make_program(int(sys.argv[1]))[0])
elif __name__ == "__main__":
    import torch._dynamo  # noqa: F401  (which each optimizer would import anew)

    import memwatch._postmortem.examining  # noqa: F401

    for own_seed in range(int(sys.argv[1]), int(sys.argv[2])):
        if (pid := os.fork()) == 0:
            print(json.dumps(verdict_on(own_seed)), flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
