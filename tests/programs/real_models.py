"""Trains the named model, with random weights, for four steps under a memory fraction.

The further arguments are batch sizes to try in turn. It prints those that fitted, as JSON.
"""

import gc
import json
import sys

import torch
from torch.nn.functional import cross_entropy

LIMIT_BYTES = 4 << 30


def vision(name, side=224, dtype=None, optimizer=torch.optim.AdamW):
    import torchvision

    model = torchvision.models.get_model(name).cuda()

    def loss(batch):
        images = torch.randn(batch, 3, side, side, device="cuda")
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            return cross_entropy(model(images), torch.randint(1000, (batch,), device="cuda"))

    return model, optimizer, loss


def language(kind, config, length, dtype=None, **sizes):
    import transformers

    with torch.device("cuda"):
        model = getattr(transformers, kind)(getattr(transformers, config)(**sizes)).train()

    def loss(batch):
        tokens = torch.randint(1, 8000, (batch, length), device="cuda")
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            return model(tokens, labels=tokens).loss

    return model, torch.optim.AdamW, loss


LLAMA = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
# Each with a batch that fits with room to spare.
MODELS = {
    "resnet50": (8, lambda: vision("resnet50", optimizer=torch.optim.SGD)),
    "vit_b_16": (4, lambda: vision("vit_b_16")),
    "mobilenet_v3": (16, lambda: vision("mobilenet_v3_large", dtype=torch.bfloat16)),
    "convnext": (4, lambda: vision("convnext_tiny")),
    "gpt2": (2, lambda: language("GPT2LMHeadModel", "GPT2Config", 128, n_layer=6)),
    "bert": (4, lambda: language("BertForMaskedLM", "BertConfig", 128, num_hidden_layers=6)),
    "t5": (
        2,
        lambda: language("T5ForConditionalGeneration", "T5Config", 128, decoder_start_token_id=0),
    ),
    "llama": (
        4,
        lambda: language(
            "LlamaForCausalLM", "LlamaConfig", 256, torch.bfloat16, num_hidden_layers=4, **LLAMA
        ),
    ),
}


def fits(model, make_optimizer, loss, batch):
    optimizer = make_optimizer(model.parameters(), lr=1e-5)
    try:
        for _ in range(4):
            loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    except torch.OutOfMemoryError:
        return False
    return True


if __name__ == "__main__":
    torch.cuda.set_per_process_memory_fraction(LIMIT_BYTES / torch.cuda.mem_get_info()[1])
    parts, fitted = MODELS[sys.argv[1]][1](), []
    for batch in map(int, sys.argv[2:]):
        fitted += [batch] * fits(*parts, batch)
        parts[0].zero_grad(), gc.collect(), torch.cuda.empty_cache()
    print(json.dumps(fitted))
