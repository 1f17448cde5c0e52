"""Train the sample model on Fashion-MNIST, and cut the calibration and test subsets.

    apt-get install dataset-fashion-mnist
    python sample_models/train.py /usr/share/datasets/fashion-mnist

The calibration images come from the training set, and the test images from the test set.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
import torchvision

from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.provenance import Source
from modeltool.core.spec import InputSpec, Preprocess, TensorSpec
from modeltool.load.checkpoint.read import from_module
from modeltool.load.checkpoint.write import save

HERE = Path(__file__).parent
MEAN, STD = 0.286, 0.353
CLASSES = ("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Boot")
# MobileNetV2 stages, as (expansion, channels, blocks, stride). Narrower ones gain nothing from int8 at this size.
STAGES = [[1, 96, 1, 1], [4, 96, 1, 1], [3, 128, 1, 2], [3, 128, 1, 2]]
ARGS = {"num_classes": 10, "inverted_residual_setting": STAGES}


def read_split(folder, prefix):
    def read(kind, header):
        with gzip.open(folder / f"{prefix}-{kind}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header).copy()

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8).astype(np.int64)


def normalise(images):
    scaled = (torch.from_numpy(images)[:, None] / 255 - MEAN) / STD
    return scaled.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def train(images, labels, epochs, batch=128):
    model = torchvision.models.mobilenet_v2(**ARGS).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = len(images) // batch
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=epochs * steps)
    for epoch in range(epochs):
        for chosen in torch.randperm(len(images))[: steps * batch].view(steps, batch).numpy():
            logits = model(normalise(images[chosen]))
            loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels[chosen]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}", flush=True)
    return model.eval().to(memory_format=torch.contiguous_format)


def save_subset(name, images, labels, per_class):
    chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
    np.savez_compressed(HERE / name, x=images[chosen], y=labels[chosen])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the four *-ubyte.gz files")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    train_set, test_set = read_split(arguments.folder, "train"), read_split(arguments.folder, "t10k")
    model = train(*train_set, arguments.epochs)
    with torch.no_grad():
        predicted = torch.cat([model(part).argmax(1) for part in normalise(test_set[0]).split(500)])
    print(f"top-1 on all 10,000 test images: {100 * (predicted.numpy() == test_set[1]).mean():.2f} %")

    preprocess = Preprocess(color="rgb", mean=(MEAN,), std=(STD,), origin="the training script", source=Source.STATED)
    manifest = Manifest(
        architectures=(Architecture("torchvision:mobilenet_v2", ARGS),),
        inputs=InputSpec((TensorSpec("input", (1, 3, 28, 28)),), preprocess, CLASSES),
    )
    save(from_module(model, manifest), HERE / "fashion.pth")
    save_subset("calib.npz", *train_set, per_class=50)
    save_subset("test.npz", *test_set, per_class=200)


if __name__ == "__main__":
    main()
