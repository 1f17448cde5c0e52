"""Regenerate the architecture index from the installed torchvision and timm.

    python scripts/build_index.py

Each model is built without memory, with a class count and a channel count that are large primes. Every
size that is a multiple of one of them is free to differ in a user's checkpoint.
"""

import gzip
import json
import sys
from dataclasses import astuple

import timm
import torchvision

from modeltool import InputError
from modeltool.core.manifest import Architecture
from modeltool.load.checkpoint.architectures import build
from modeltool.load.libraries import index
from modeltool.load.libraries.building import without_memory

PRIMES = {"num_classes": 1009, "in_chans": 1013}


def variants():
    for name in torchvision.models.list_models(exclude="quantized_*"):
        choices = [{}]
        if name in ("googlenet", "inception_v3"):
            flags = (False, True)
            choices = [{"aux_logits": aux, "transform_input": shift} for aux in flags for shift in flags]
        elif name.startswith(("fcn_", "deeplabv3_")):
            choices = [{"aux_loss": False}, {"aux_loss": True}]
        elif name.startswith("ssdlite"):
            choices = [{}, {"imagenet_backbone": True}]
        yield from ((f"torchvision:{name}", args) for args in choices)
    yield from ((f"timm:{name}", {}) for name in timm.list_models())


def build_shapes(name, args):
    for free in (PRIMES, {"num_classes": PRIMES["num_classes"]}, {}):
        try:
            with without_memory():
                return build(Architecture(name, args | free)), free
        except InputError:
            continue
    if name.startswith("torchvision:"):  # RegNet computes its widths from tensor values
        return build(Architecture(name, args | PRIMES)), PRIMES
    return None, {}


def entry(name, args, shapes, primes, modules):
    names = index.sorted_keys(shapes)
    free = [
        (position, axis, argument, size // prime)
        for position, key in enumerate(names)
        for axis, size in enumerate(shapes[key])
        for argument, prime in primes.items()
        if size and size % prime == 0
    ]
    digests = index.digest(names), index.shapes_digest(shapes, free)
    return index.Entry(name, args, *digests, free, index.digest(sorted(modules)), index.sketch(shapes))


def main():
    entries = []
    for name, args in variants():
        module, primes = build_shapes(name, args)
        if module is None:
            print(f"left out, since it cannot be built without memory: {name}", file=sys.stderr)
            continue
        state = module.state_dict()
        shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
        entries.append(entry(name, args, shapes, primes, state._metadata))
        backbone = {key: shape for key, shape in shapes.items() if PRIMES["num_classes"] not in shape}
        if name.startswith("timm:") and backbone != shapes:
            entries.append(entry(name, {"num_classes": 0}, backbone, primes, state._metadata))
    document = {
        "torchvision": torchvision.__version__,
        "timm": timm.__version__,
        "entries": [astuple(one) for one in entries],
    }
    index.INDEX_FILE.write_bytes(gzip.compress(json.dumps(document, separators=(",", ":")).encode(), mtime=0))
    print(f"{len(entries)} entries, {index.INDEX_FILE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
