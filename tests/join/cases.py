"""Data with known duplicates, and a judge that keeps a record."""

import torch

from torchcal import CalibratedJoin


def records(sizes, noise=0.5, dimension=16, seed=0):
    """Shuffled items in groups of these sizes, and the group of each."""
    generator = torch.Generator().manual_seed(seed)
    entities = torch.repeat_interleave(torch.tensor(sizes))
    entities = entities[torch.randperm(len(entities), generator=generator)]
    centres = torch.randn(len(sizes), dimension, generator=generator)
    return centres[entities] + noise * torch.randn(len(entities), dimension, generator=generator), entities


X, ENTITIES = records([2] * 250 + [3] * 50 + [1] * 100, noise=0.4)


class Judge:
    def __init__(self, left=ENTITIES, right=None):
        self.left, self.right = left, left if right is None else right
        self.asked, self.n_calls = [], 0

    def truth(self, pairs):
        return self.left[pairs[:, 0].cpu()] == self.right[pairs[:, 1].cpu()]

    def __call__(self, i, j):
        pairs = torch.stack([i, j], dim=1)
        self.asked += map(tuple, pairs.tolist())
        self.n_calls += 1
        return self.truth(pairs)

    def precision(self, pairs):
        return float(self.truth(pairs).double().mean()) if len(pairs) else 1.0

    def recall(self, pairs):
        same = self.left[:, None] == self.right
        return int(self.truth(pairs).sum()) / int((same.triu(1) if self.left is self.right else same).sum())


def enrolled(x=X, right=None, **options):
    return CalibratedJoin(**{"precision": 0.9} | options).enroll(x, right)


def as_set(pairs):
    return set(map(tuple, pairs.tolist()))


def assert_same_result(join, other):
    for ours, theirs in zip((*join(), join.groups()), (*other(), other.groups()), strict=True):
        assert ours.cpu().equal(theirs.cpu())
