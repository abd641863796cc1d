"""Write the archive of tiny models with their runtimes' outputs: python -m tests.models.record_runtimes

It needs the `peers` extra. Run it again after a change to `tests/tflite_cases.py` or to ONNX's quantised cases.
"""

import io
import itertools
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from tests import onnx_cases, tflite_cases
from tests.runtimes import RESOLVERS

ARCHIVE = Path(__file__).with_name("recorded_runtimes.tar.xz")
NHWC_SHAPE = (2, 5, 4, 4)
NCHW_SHAPE = (2, 4, 5, 4)
SEEDS = range(60)


def folder_name(*parts):
    """For example, tflite-conv-int8-int32."""
    words = [part.__name__ if isinstance(part, type) else str(part) for part in parts]
    return "-".join(words).replace(",", "").replace(" ", "_")


FLOAT_TFLITE = {folder_name("tflite", name, np.float32): name for name in tflite_cases.FLOAT_CASES}
REFUSED_TFLITE = {folder_name("refused", operator): operator for operator in tflite_cases.REFUSALS}
QUANTIZED_TFLITE = {
    **{folder_name("tflite", *case): (tflite_cases.integer_model, case) for case in tflite_cases.INTEGER_CASES},
    **{folder_name("convert", *case): (tflite_cases.conversion_model, case) for case in tflite_cases.CONVERSIONS},
}
QUANTIZED_ONNX = {folder_name(*case): case for case in onnx_cases.QUANTIZED_CASES}


def outputs_of(model):
    model.infer_shapes()
    return {runtime: model.runner(runtime)() for runtime in RESOLVERS}


def disagreement(model):
    """The number of pairs of runtimes whose outputs differ."""
    pairs = itertools.combinations(outputs_of(model).values(), 2)
    return sum(not np.array_equal(first, second) for first, second in pairs)


def record(root):
    """Make a folder for each case, which holds the model, its input x, and an output for each runtime."""

    def store(name, model, filename, outputs):
        (root / name).mkdir()
        model.save(root / name / filename)
        for stem, array in {"x": model.x, **outputs}.items():
            np.save(root / name / stem, array)

    seeded = partial(np.random.default_rng, 0)
    for name, case in FLOAT_TFLITE.items():
        model = tflite_cases.float_model(seeded(), NHWC_SHAPE, case)
        store(name, model, "model.tflite", {"tflite": model.runner("tflite")()})
    for name, operator in REFUSED_TFLITE.items():
        store(name, tflite_cases.refused_model(seeded(), NHWC_SHAPE, operator), "model.tflite", {})
    for name, (build, case) in QUANTIZED_TFLITE.items():
        # The runtimes round few values differently, so a tiny model tells them apart only if it is chosen to.
        model = max((build(np.random.default_rng(seed), NHWC_SHAPE, *case) for seed in SEEDS), key=disagreement)
        store(name, model, "model.tflite", outputs_of(model))
    for name, case in QUANTIZED_ONNX.items():
        model = onnx_cases.quantized_model(seeded(), NCHW_SHAPE, *case)
        store(name, model, "model.onnx", {"onnxruntime": model.run()})


def main():
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in sorted(Path(folder).glob("*/*")):
                # An entry without an owner or a time makes the archive the same on every run.
                entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
                entry.size = path.stat().st_size
                archive.addfile(entry, io.BytesIO(path.read_bytes()))


if __name__ == "__main__":
    main()
