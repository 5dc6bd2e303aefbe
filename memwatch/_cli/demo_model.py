"""The demo's job: a small transformer that learns to write like Python's own documentation."""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn


class TextModel(nn.Module):
    """Predicts each byte of a text from the bytes before it."""

    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: Tensor) -> Tensor:
        length = text.shape[1]
        hidden = self.bytes(text) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=text.device)
        for layer in self.layers:
            hidden = layer(hidden, src_mask=mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


class Training:
    def __init__(self, device: str, *, is_small: bool) -> None:
        torch.manual_seed(0)
        sizes = (64, 2, 64, 16) if is_small else (256, 4, 128, 128)
        width, depth, context, self._batch_size = sizes
        text = bytearray("".join(topics.values()).encode())
        self._samples = torch.frombuffer(text, dtype=torch.uint8).unfold(0, context + 1, 1)
        self._device = device
        self.model = TextModel(width, depth, context).to(device)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-3)

    def forward(self) -> Tensor:
        chosen = torch.randint(len(self._samples), (self._batch_size,))
        batch = self._samples[chosen].to(self._device, torch.long)
        logits = self.model(batch[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def update(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()
