"""Loops as people write them for torch.jit.script. Each takes x of shape (batch, time, 3)."""

import torch
from torch import nn


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.recur = nn.Linear(3, 4), nn.Linear(4, 4)

    def cell(self, x, h):
        return torch.tanh(self.project(x) + self.recur(h))


class ForRange(Recurrence):
    def forward(self, x):
        h = torch.zeros(x.size(0), 4)
        for t in range(x.size(1)):
            h = self.cell(x[:, t], h)
        return h


class WhileCounter(Recurrence):
    def forward(self, x):
        h, t = torch.zeros(x.size(0), 4), 0
        while t < x.size(1):
            h = self.cell(x[:, t], h)
            t += 2
        return h


class CountsDown(Recurrence):
    def forward(self, x):
        h, t, rows = torch.zeros(x.size(0), 4), x.size(1) - 1, []
        while t >= 0:
            h = self.cell(x[:, t], h)
            rows.append(h)
            t -= 1
        return torch.stack(rows, 1)


class Appends(Recurrence):
    def forward(self, x):
        h = torch.zeros(x.size(0), 4)
        rows = [h]
        for t in range(1, x.size(1)):
            h = self.cell(x[:, t], h)
            rows.append(h)
        return torch.cat(rows, 1) + rows[-1].sum() / len(rows)


class Unbinds(Recurrence):
    def forward(self, x):
        h, steps = torch.zeros(x.size(0), 4), x.unbind(1)
        rows = torch.jit.annotate(list[torch.Tensor], [])
        for t in range(len(steps)):
            h = self.cell(steps[t], h)
            rows += [h]
        return torch.stack(rows)


class WritesRows(Recurrence):
    def forward(self, x):
        h, y = torch.zeros(x.size(0), 4), torch.zeros(x.size(0), x.size(1), 4)
        for t in range(x.size(1)):
            h = self.cell(x[:, t], h)
            y[:, t] = h
        return y


class SlicesWindows(Recurrence):
    def forward(self, x):
        h = torch.zeros(x.size(0), 4)
        for t in range(x.size(1) - 1):
            h = self.cell(x[:, t : t + 2].mean(1), h)
        return h


class Breaks(Recurrence):
    def forward(self, x):
        h, rows = torch.zeros(x.size(0), 4), []
        for t in range(x.size(1)):
            h = h + self.cell(x[:, t], h).abs()
            rows.append(h)
            if bool(h.mean() > 1):
                break
        return torch.stack(rows).mean(0)


class Converges(Recurrence):
    def forward(self, x):
        h, change = torch.zeros(x.size(0), 4), torch.tensor(1.0)
        while bool(change > 1e-2):
            new = self.cell(x[:, 0], h)
            h, change = new, (new - h).abs().max()
        return h


class Nested(Recurrence):
    def forward(self, x):
        h = torch.zeros(x.size(0), 4)
        for t in range(x.size(1)):
            repeats = 0
            while repeats <= t:
                h = self.cell(x[:, t], h)
                repeats += 1
        return h


COUNTED = [ForRange, WhileCounter, CountsDown, Appends, Unbinds, WritesRows, SlicesWindows, Nested]
STOPPING = [Breaks, Converges]
