"""Train conv, relu, pool and dense layers to tell four kinds of strokes apart: python samples/train.py"""

import numpy as np

from convcli import Convolution, Pooling

SIDE, FILTERS = 12, 8
DIRECTIONS = [(0, 1), (1, 0), (1, 1), (1, -1)]


def draw(random, count):
    """Noisy pictures with one short stroke each, and the number of its direction."""
    labels = random.integers(len(DIRECTIONS), size=count)
    pictures = random.normal(0, 0.2, (count, 1, SIDE, SIDE))
    for picture, label in zip(pictures, labels, strict=True):
        cells = random.integers(2, SIDE - 2, 2) + np.outer(range(-2, 3), DIRECTIONS[label])
        picture[0, cells[:, 0], cells[:, 1]] += 1
    return pictures, labels


class Network:
    def __init__(self, random):
        self.conv = Convolution(random.normal(0, 0.4, (FILTERS, 1, 3, 3)), np.zeros(FILTERS), pad=1)
        self.pool = Pooling(4, 4, stride=4)
        self.dense = random.normal(0, 0.1, (FILTERS * (SIDE // 4) ** 2, len(DIRECTIONS)))

    def forward(self, pictures):
        self.sums = self.conv.forward(pictures)
        self.features = self.pool.forward(np.maximum(self.sums, 0))
        scores = self.features.reshape(len(pictures), -1) @ self.dense
        powers = np.exp(scores - scores.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    def learn(self, pictures, labels, rate):
        """One descent step on the cross-entropy."""
        dscores = (self.forward(pictures) - np.eye(len(DIRECTIONS))[labels]) / len(labels)
        dfeatures = (dscores @ self.dense.T).reshape(self.features.shape)
        self.conv.backward(self.pool.backward(dfeatures) * (self.sums > 0))
        self.dense -= rate * self.features.reshape(len(labels), -1).T @ dscores
        self.conv.W -= rate * self.conv.dW
        self.conv.b -= rate * self.conv.db


def main():
    random = np.random.default_rng(0)
    network, (pictures, labels) = Network(random), draw(random, 400)
    for step in range(401):
        if step % 100 == 0:
            accuracy = (network.forward(pictures).argmax(1) == labels).mean()
            print(f"step {step:3}: {accuracy:.0%} of unseen pictures right")
        network.learn(*draw(random, 32), rate=0.2)


if __name__ == "__main__":
    main()
