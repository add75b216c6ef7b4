"""A loss that is finite, with a gradient that is not: fptrap names the forward line to fix."""

import torch
from torch import nn

import fptrap


class Distance(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)

    def forward(self, left, right):
        gap = self.embed(left) - self.embed(right)
        return gap.square().sum(dim=1).sqrt()


torch.manual_seed(0)
model = Distance()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

# The second pair is a token and itself, and sqrt has no slope at 0.
left, right = torch.tensor([1, 2, 3]), torch.tensor([4, 2, 5])
try:
    with fptrap.enabled():
        loss = model(left, right).mean()
        loss.backward()
        optimizer.step()
except fptrap.FloatingPointFault as error:
    print(error)
print("weights are finite:", bool(model.embed.weight.isfinite().all()))
