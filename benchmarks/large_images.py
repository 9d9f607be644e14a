"""A light model on batches of 256 x 3 x 224 x 224: large_images.py loader|list

It prints the seconds that its training thread took for a batch, by their median.
"""

import statistics
import sys
import time

import torch
from torch.utils.data import DataLoader

torch.manual_seed(0)
batches = [(torch.rand(256, 3, 224, 224), torch.rand(256, 1))] * 30
model = torch.nn.Sequential(torch.nn.MaxPool2d(1, 112), torch.nn.Flatten(), torch.nn.Linear(12, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
seconds, began = [], time.thread_time()
for images, targets in DataLoader(batches, None) if sys.argv[1] == "loader" else batches:
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(images.view_as(images)), targets).backward()
    optimizer.step()
    time.sleep(0.1)
    seconds.append(time.thread_time() - began)
    began = time.thread_time()
print(statistics.median(seconds))
