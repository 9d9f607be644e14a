"""Train a transformer for 12 batches: transformer.py DTYPE [a T5's name or folder]

It prints the median seconds of a batch.
"""

import statistics
import sys
import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

WORDS, WIDTH = 1000, 256


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True)
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.encoder(self.embedding(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


torch.manual_seed(0)
model: nn.Module = Encoder()
if len(sys.argv) > 2:
    from transformers import AutoModelForSeq2SeqLM

    model = AutoModelForSeq2SeqLM.from_pretrained(sys.argv[2]).train()
model.to(getattr(torch, sys.argv[1]))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
seconds = []
for tokens in DataLoader(torch.randint(WORDS, (12 * 4, 32)), 4):
    began = time.perf_counter()
    optimizer.zero_grad()
    loss = model(tokens) if isinstance(model, Encoder) else model(tokens, labels=tokens).loss
    loss.log().backward()
    optimizer.step()
    seconds.append(time.perf_counter() - began)
print(statistics.median(seconds))
