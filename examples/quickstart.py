"""Train a small Siamese network on handwritten digits, calibrate it, and test it."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import torchcal

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
train, calibration, test = torch.randperm(len(images)).split([200, 800, 797])

# An ordinary contrastive loss: pull matching pairs together, and push the others 1 apart.
encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))
optimiser = torch.optim.Adam(encoder.parameters(), lr=3e-3)
for _ in range(300):
    first, second = train[torch.randint(len(train), (2, 256))]
    distance = nn.functional.pairwise_distance(encoder(images[first]), encoder(images[second]))
    loss = torch.where(labels[first] == labels[second], distance, (1 - distance).relu()).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

model = torchcal.CalibratedSiamese(encoder, alpha=0.05, new_classes=False)  # only these ten digits occur
model.calibrate(images[calibration], labels[calibration])
report = model.evaluate(images[test], labels[test])
print(report)
print(f"For 1% false matches, accept distances up to {model.threshold(false_match_rate=0.01):.3f}")
report.plot().savefig("quickstart.png", dpi=110)
print("Saved quickstart.png")
