"""How close the training monitor stays to a fresh fit, and what it adds to a training step.

    python benchmarks/monitor.py [--seeds 5] [--device cuda]

A small convolutional network learns scikit-learn's handwritten digits. At checkpoints, all images are
labelled by the monitor and by a fresh `StreamingGMM`. Each is scored by its NMI with the digits. A second
fresh fit, from another seed, shows how much of a gap is luck.
"""

import argparse
import time

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import normalized_mutual_info_score
from torch import nn

from streamgmm import ClusterMonitor, StreamingGMM

CHECKPOINTS = (32, 64, 128, 256, 384, 512)
BATCH_ROWS, WIDTH, CLASSES = 64, 128, 10


def make_encoder() -> nn.Module:
    convolutions = nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64 * 64, WIDTH), nn.ReLU())


def now(device: str) -> float:
    """On a CPU, processor time, which other programs disturb least."""
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def train(seed: int, device: str) -> tuple[list[list[float]], float, float]:
    """The three NMIs at each checkpoint, and the seconds of a step in training and in the monitor."""
    torch.manual_seed(seed)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits.target, device=device)
    encoder, head = make_encoder().to(device), nn.Linear(WIDTH, CLASSES, device=device)
    optimiser = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
    monitor = ClusterMonitor(CLASSES)
    scores, training, monitoring = [], 0.0, 0.0
    for step, batch in enumerate(torch.randint(len(images), (CHECKPOINTS[-1], BATCH_ROWS)), 1):
        started = now(device)
        activations = encoder(images[batch])
        optimiser.zero_grad()
        nn.functional.cross_entropy(head(activations), labels[batch]).backward()
        optimiser.step()
        trained = now(device)
        monitor.step(activations)
        training, monitoring = training + trained - started, monitoring + now(device) - trained
        if step in CHECKPOINTS:
            with torch.no_grad():
                embeddings = encoder(images)
            fits = (StreamingGMM(CLASSES, random_state=n, device=device).fit(embeddings) for n in (0, 1))
            found = (model.predict(embeddings) for model in (monitor, *fits))
            scores.append([normalized_mutual_info_score(digits.target, clusters.cpu()) for clusters in found])
    return scores, training / CHECKPOINTS[-1], monitoring / CHECKPOINTS[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    runs = [train(seed, arguments.device) for seed in range(arguments.seeds)]
    scores, training, monitoring = map(np.array, zip(*runs, strict=True))
    print("step  monitor  fresh fit  largest gap  between fresh fits")
    for step, (ours, fresh, other) in zip(CHECKPOINTS, scores.transpose(1, 2, 0), strict=True):
        gap, luck = (fresh - ours).max(), np.abs(fresh - other).max()
        print(f"{step:4}  {ours.mean():7.3f}  {fresh.mean():9.3f}  {gap:11.3f}  {luck:18.3f}")
    share = monitoring.sum() / training.sum()
    print(f"a training step takes {1e3 * training.mean():.2f} ms, and the monitor adds {share:.1%}")


if __name__ == "__main__":
    main()
