"""Random layers, computed in plain NumPy with faults planted in them. It shares no code with the package.

A `Planted` has our settings, the faults that it can have, and `compute(faults)`. Each fault has a group, whose members
exclude each other, and a pattern that its cause must match.
"""

import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests import integer_reference as exact


class Planted(NamedTuple):
    kind: str
    x: np.ndarray
    settings: dict
    faults: dict
    compute: object
    stage: str = "out"
    dout: np.ndarray | None = None

    def is_named(self, faults, cause):
        return len(cause.changes) <= len(faults) and all(
            re.search(self.faults[each][1], cause.explanation) for each in faults
        )


WINDOW = {
    "flip": ("kernel", "180 degrees"),
    "transpose": ("kernel", "kernel is transposed"),
    "weights as hwio": ("flattening", "flattened"),
    "window moves by 1": ("stride", "moves by 1"),
    "input as nhwc": ("input", "input is stored with"),
    "bgr": ("colours", "BGR, not RGB"),
    "last channel dropped": ("channels", "last input channel is left out"),
    "edge padding": ("padding", "copies of the edge"),
    "reflected padding": ("padding", "skips the edge"),
    "rows wrap": ("padding", "rows wrap"),
    "sum not reset": ("state", "not reset"),
    "sum runs along the row": ("state", "not reset"),
    "no bias": ("bias", "bias is missing"),
    "first bias for all": ("bias", "wrong index"),
    "bias by flat index": ("bias", "wrong index"),
}
PLACES = {
    "channels permuted": ("order", "permuted|reverse order"),
    "output as nhwc": ("axes", "channels last"),
    "border zero": ("border", "left at zero"),
}
STREAM = {"late": ("stream", "late by"), "early": ("stream", "early by"), "short": ("stream", "too short")}


def padded(x, pad, faults, value=0):
    sides = [(0, 0), (0, 0), (pad, pad), (pad, pad)]
    if "rows wrap" in faults:
        high, wide = x.shape[2:]
        line = np.pad(x.reshape(*x.shape[:2], -1), [(0, 0), (0, 0), (pad * wide + pad,) * 2], constant_values=value)
        return line[..., np.add.outer(np.arange(high + 2 * pad) * wide, np.arange(wide + 2 * pad))]
    mode = "edge" if "edge padding" in faults else "reflect" if "reflected padding" in faults else None
    return np.pad(x, sides, mode) if mode else np.pad(x, sides, constant_values=value)


def sums(x, w, b, stride, pad, faults, value=0):
    x = x[:, ::-1] if "bgr" in faults else x
    x = x.reshape(len(x), *x.shape[2:], -1).transpose(0, 3, 1, 2) if "input as nhwc" in faults else x
    w = w.transpose(2, 3, 1, 0).reshape(w.shape) if "weights as hwio" in faults else w
    w = w[..., ::-1, ::-1] if "flip" in faults else w.swapaxes(2, 3) if "transpose" in faults else w
    if "last channel dropped" in faults:
        x, w = x[:, :-1], w[:, :-1]
    cells = sliding_window_view(padded(x, pad, faults, value), w.shape[2:], (2, 3))
    high, wide = cells[:, :, ::stride, ::stride].shape[2:4]
    cells = cells[:, :, :high, :wide] if "window moves by 1" in faults else cells[:, :, ::stride, ::stride]
    out = np.einsum("nchwij,fcij->nfhw", cells, w, optimize=True)
    out = out.cumsum(1) if "sum not reset" in faults else out.cumsum(3) if "sum runs along the row" in faults else out
    if "bias by flat index" in faults:
        return out + b[np.arange(out.size) % len(b)].reshape(out.shape)
    return out + (0 if "no bias" in faults else b[0] if "first bias for all" in faults else b[:, None, None])


def placed(out, faults, stride=1, pad=0, size=1, shape=None):
    if "border zero" in faults:
        starts = (np.arange(count) * stride - pad for count in out.shape[2:])
        down, across = ((each >= 0) & (each + size <= length) for each, length in zip(starts, shape, strict=True))
        out = out * np.outer(down, across) if down.any() and across.any() else out
    if "channels permuted" in faults:
        out = out[:, np.roll(np.arange(out.shape[1]), 1)]
    out = out.transpose(0, 2, 3, 1) if "output as nhwc" in faults else out
    if "late" in faults:
        return np.concatenate([np.zeros(3, out.dtype), out.ravel()[:-3]])
    return out.ravel()[2:] if "early" in faults else out.ravel()[:-5] if "short" in faults else out


def some_sizes(random):
    size = int(random.choice([2, 3, 3, 3, 5]))
    shape = (random.integers(1, 3), random.integers(1, 13), *random.integers(7, 25, 2))
    return (
        shape,
        (random.integers(1, 17), shape[1], size, size),
        int(random.choice([1, 1, 2])),
        int(random.choice([0, size // 2, size // 2])),
    )


def float_layer(random, sizes=None):
    shape, w_shape, stride, pad = sizes or some_sizes(random)
    x, w, b = (random.standard_normal(each, np.float32) for each in (shape, w_shape, w_shape[0]))
    has_relu = bool(random.integers(2))

    def compute(faults):
        operands = x, w
        if "tf32" in faults:
            operands = (((each.view("u4") + 0x1000) & 0xFFFFE000).view("f4") for each in operands)
        elif "bfloat16" in faults:
            operands = (each.astype(ml_dtypes.bfloat16).astype(np.float32) for each in operands)
        out = sums(*operands, b, stride, pad, faults)
        out = np.maximum(out, 0) if has_relu != ("relu" in faults) else out
        return placed(
            out * np.float32(0.25) if "a quarter" in faults else out, faults, stride, pad, w.shape[2], shape[2:]
        )

    own = {"tf32": ("operands", "TF32"), "bfloat16": ("operands", "bfloat16"), "relu": ("activation", "relu is")}
    settings = {"kernel": w, "bias": b, "stride": stride, "pad": pad, "activation": "relu" if has_relu else None}
    return Planted("conv", x, settings, WINDOW | PLACES | own | {"a quarter": ("scale", "divided by 4")}, compute)


def whole_layer(random):
    shape, w_shape, stride, pad = some_sizes(random)
    x, w = random.integers(0, 256, shape, np.uint8), random.integers(-128, 128, w_shape, np.int8)
    b = random.integers(-9999, 9999, len(w))

    def compute(faults):
        cells, weights = x.view("i1") if "signed" in faults else x, w.view("u1") if "unsigned" in faults else w
        out = sums(cells.astype(int), weights.astype(int), b, stride, pad, faults)
        out = out >> 6 if "shifted" in faults else out
        out = (
            out.astype(np.int16)
            if "wraps" in faults
            else out.clip(-(2**15), 2**15 - 1)
            if "saturates" in faults
            else out
        )
        return placed(out, faults, stride, pad, w.shape[2], shape[2:])

    own = {
        "signed": ("sign", "input is read as signed"),
        "unsigned": ("weights' sign", "weights are read as unsigned"),
        "shifted": ("scale", "divided by 64"),
        "wraps": ("word", "wrap around in int16"),
        "saturates": ("word", "saturated .* int16"),
    }
    return Planted(
        "conv", x, {"kernel": w, "bias": b, "stride": stride, "pad": pad}, WINDOW | PLACES | STREAM | own, compute
    )


def int8_layer(random, sizes=None):
    shape, w_shape, stride, pad = sizes or some_sizes(random)
    x, w = random.integers(-128, 128, shape, np.int8), random.integers(-127, 128, w_shape, np.int8)
    b, (zero, output_zero) = random.integers(-9999, 9999, len(w)), random.choice([-128, -37, -5, 21], 2).tolist()
    multipliers, shift = random.integers(2**30, 2**31, len(w)), -round(np.log2(w[0].size) / 2 + 6.5)
    has_relu = bool(random.integers(2))

    def compute(faults):
        own = 0 if "no zero" in faults else -zero if "zero negated" in faults else zero
        cells = (x.view("u1") if "unsigned" in faults else x).astype(int) - own
        out = sums(cells, w.astype(int), b, stride, pad, faults, -own if "padded with 0" in faults else 0)
        out = out.astype(np.int16).astype(int) if "16 bits" in faults else out
        product = out * (multipliers[0] if "one factor" in faults else multipliers[:, None, None])
        high, half = (product + 2**30) >> 31, 1 << -shift - 1
        rounded = {
            "floor": product >> 31 - shift,
            "trunc": np.sign(product) * (np.abs(product) >> 31 - shift),
            "single": (product + (half << 31)) >> 31 - shift,
            "double-up": (high + half) >> -shift,
        }
        out = next((rounded[each] for each in faults if each in rounded), (high + half - (high < 0)) >> -shift)
        own = 0 if "no output zero" in faults else -output_zero if "output zero negated" in faults else output_zero
        out = (np.maximum(out, 0) if has_relu else out) + own
        out = (out if "wraps" in faults else out.clip(*exact.limits("int8"))).astype(np.int8)
        return placed(out, faults, stride, pad, w.shape[2], shape[2:])

    own = {
        "no zero": ("zero", "input's zero point is missing"),
        "zero negated": ("zero", "input's zero point has the wrong sign"),
        "padded with 0": ("padding", "not used for the padding"),
        "no output zero": ("output zero", "output's zero point is missing"),
        "output zero negated": ("output zero", "output's zero point has the wrong sign"),
        "unsigned": ("sign", "input is read as unsigned"),
        "16 bits": ("accumulator", "only 16 bits, and wraps"),
        "one factor": ("factor", "one factor"),
        "wraps": ("overflow", "wrap around"),
        **{
            name: ("rounding", f"rounding is {name.replace('single', 'half-up')},")
            for name in ("floor", "trunc", "single", "double-up")
        },
    }
    settings = {"kernel": w, "bias": b, "stride": stride, "pad": pad, "activation": "relu" if has_relu else None}
    settings |= {"input_zero": zero, "output_zero": output_zero, "multiplier": multipliers, "shift": shift}
    return Planted("conv", x, settings, WINDOW | PLACES | STREAM | own, compute)


def pooling(random):
    x = random.standard_normal((1, random.integers(1, 9), *random.integers(4, 12, 2) * 2), np.float32) - np.float32(0.7)
    mode = random.choice(["max", "avg"]).item()

    def compute(faults):
        wider = np.pad(
            x, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=0 if "overhang" in faults and mode == "avg" else np.nan
        )
        cells = sliding_window_view(wider, (3, 3), (2, 3))
        high, wide = cells[:, :, ::2, ::2].shape[2:4]
        cells = cells[:, :, :high, :wide] if "window moves by 1" in faults else cells[:, :, ::2, ::2]
        out = (np.nanmax if (mode == "max") != ("other mode" in faults) else np.nanmean)(cells, (4, 5))
        out = out[:, :, :-1, :-1] if "floor" in faults else out
        return placed(np.tanh(out) if "tanh" in faults else out.clip(0) if "relu" in faults else out, faults)

    own = {
        "relu": ("activation", "starts at 0|relu is added"),
        "tanh": ("activation", "tanh is added"),
        "overhang": ("mode", "divides by the full window size"),
        "other mode": ("mode", "takes each window's"),
        "floor": ("size", "rounded down"),
    }
    shared = {name: (WINDOW | PLACES)[name] for name in ("window moves by 1", "channels permuted", "output as nhwc")}
    return Planted("pool", x, {"size": 3, "stride": 2, "ceil": True, "mode": mode}, own | shared, compute)


def blur(random):
    x, sigma = random.integers(0, 256, (1, 1, 40, 36)).astype(np.float32), random.choice([1, 1.5, 2.5]).item()

    def compute(faults):
        reach = int(2 * sigma) if "cut" in faults else int(4 * sigma + 0.5)
        bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
        out = sums(x, (np.outer(bell, bell) / bell.sum() ** 2)[None, None], np.zeros(1), 1, reach, faults)
        if "border copied" in faults:
            out = np.where(np.pad(np.ones((40 - 2 * reach, 36 - 2 * reach)), reach), out, x)
        return np.floor(out) if "truncated" in faults else out.astype(np.float32)

    own = {
        "cut": ("size", "Gaussian is cut"),
        "border copied": ("padding", "copied from the input"),
        "truncated": ("storing", "truncated"),
    }
    shared = {name: WINDOW[name] for name in ("edge padding", "reflected padding")}
    return Planted("conv", x, {"kernel": f"gaussian({sigma})", "pad": "same"}, own | shared, compute)


def signal(random):
    x = random.standard_normal((1, random.integers(1, 5), random.integers(30, 90)), np.float32)
    w, is_transposed = random.standard_normal((x.shape[1], x.shape[1], 5), np.float32), bool(random.integers(2))

    def compute(faults):
        taps = w[..., ::-1] if "flip" in faults else w
        if not is_transposed:
            line = np.pad(x, [(0, 0), (0, 0), (2, 2) if "centred" in faults else (4, 0)])
            return np.einsum("ncwi,fci->nfw", sliding_window_view(line, 5, 2), taps)
        out = np.zeros((1, len(w), 2 * x.shape[2] + 3), np.float32)
        for tap in range(5):
            out[..., tap::2][..., : x.shape[2]] += np.einsum("ncw,cf->nfw", x, taps[..., tap])
        return out[..., 1:-3] if "cropped" in faults else out[..., 2:-2]

    faults = {"flip": WINDOW["flip"], "centred": ("pad", "keep its size"), "cropped": ("pad", "cropped one cell")}
    settings = {"transposed": True, "stride": 2, "pad": 2} if is_transposed else {"pad": "causal"}
    return Planted("conv", x, settings | {"kernel": w}, faults, compute)


def folded(dcol, shape, stride, pad, faults):
    """`dcol` is (N, C, OH, OW, FH, FW)."""
    step, size = 1 if "stride forgotten" in faults else stride, dcol.shape[-1]
    dx = np.zeros((*shape[:2], shape[2] + 2 * pad, shape[3] + 2 * pad), dcol.dtype)
    for i, j in np.ndindex(dcol.shape[2:4]):
        window = dx[..., i * step : i * step + size, j * step : j * step + size]
        window[...] = dcol[:, :, i, j] + (0 if "overwrites" in faults else window)
    return dx[..., pad : pad + shape[2], pad : pad + shape[3]]


BACKWARD = {"stride forgotten": ("stride", "ignores the stride"), "mean": ("scale", "mean over the batch")}


def conv_gradient(random, sizes=None):
    shape, w_shape, stride, pad = sizes or some_sizes(random)
    x, w, b = (random.standard_normal(each, np.float32) for each in (shape, w_shape, w_shape[0]))
    z, has_relu = sums(x, w, b, stride, pad, ()), bool(random.integers(2))
    dout, stage = random.standard_normal(z.shape, np.float32), random.choice(["dx", "dx", "dW", "dW", "db"]).item()

    def compute(faults):
        dz = dout * (z > 0) if has_relu and "no mask" not in faults else dout
        dz = dz / np.float32(len(x)) if "mean" in faults else dz
        if stage == "db":
            return dz.sum((0, 2, 3))
        if stage == "dx":
            dcol = np.einsum(
                "nfhw,fcij->nchwij", dz, w[..., ::-1, ::-1] if "not flipped" in faults else w, optimize=True
            )
            return folded(dcol, shape, stride, pad, faults)
        step = 1 if "stride forgotten" in faults else stride
        cells = sliding_window_view(padded(x, pad, ()), w.shape[2:], (2, 3))[:, :, ::step, ::step]
        dW = np.einsum("nchwij,nfhw->fcij", cells[:, :, : z.shape[2], : z.shape[3]], dz, optimize=True)
        return dW[..., ::-1, ::-1] if "not flipped" in faults else dW

    own = {
        "not flipped": ("flip", "not flipped in dx"),
        "overwrites": ("adding", "overwrites"),
        "no mask": ("activation", "relu is missing"),
    }
    settings = {"kernel": w, "bias": b, "stride": stride, "pad": pad, "activation": "relu" if has_relu else None}
    return Planted("conv", x, settings, BACKWARD | own, compute, stage, dout)


def pool_gradient(random):
    x = random.integers(0, 5, (random.integers(1, 4), random.integers(1, 5), 12, 14)).astype(np.float32)
    cells = sliding_window_view(x, (2, 2), (2, 3))[:, :, ::2, ::2].reshape(*x.shape[:2], 6, 7, 4)
    dout = random.standard_normal(cells.shape[:4], np.float32)

    def compute(faults):
        chosen = cells == cells.max(-1, keepdims=True)
        chosen = chosen if "ties" in faults else chosen & (chosen.cumsum(-1) == 1)
        dcol = chosen * dout[..., None] / np.float32(len(x) if "mean" in faults else 1)
        return folded(dcol.reshape(*dout.shape, 2, 2), x.shape, 2, 0, faults)

    return Planted(
        "pool",
        x,
        {},
        {"ties": ("ties", "each one gets the whole gradient"), "mean": BACKWARD["mean"]},
        compute,
        "dx",
        dout,
    )


LAYERS = [
    float_layer,
    float_layer,
    whole_layer,
    int8_layer,
    int8_layer,
    pooling,
    blur,
    signal,
    conv_gradient,
    pool_gradient,
]


def differ(a, b):
    a, b = a.squeeze(), b.squeeze()
    return a.shape != b.shape or not np.allclose(a, b, rtol=0, atol=2e-5 * np.abs(b).max() * (b.dtype.kind == "f"))


def with_faults(random, count, make):
    """A layer, and faults of which each shows in its result."""
    while True:
        layer = make(random)
        faults = set(random.choice(list(layer.faults), count, replace=False).tolist())
        if len({layer.faults[each][0] for each in faults}) == count:
            theirs = layer.compute(faults)
            if np.ptp(theirs.astype(float)) and all(
                differ(theirs, layer.compute(rest)) for rest in [set(), *(faults - {each} for each in faults)]
            ):
                return layer, faults, theirs


def with_noise(random, right):
    """`right`, spoiled in a way that has no cause."""
    kind, is_integer_valued = random.integers(5), right.dtype.kind != "f"
    spread = right.astype(float).std() + 1
    if kind == 0:
        noise = random.integers(0, 2, right.shape) * random.choice([-1, 1]) * (1 if is_integer_valued else spread / 99)
    elif kind == 1:
        noise = random.normal(0, spread * 10 ** random.uniform(-1 if is_integer_valued else -4, 0), right.shape)
    elif kind == 2:
        noise = np.zeros(right.shape)
        noise.flat[random.integers(right.size, size=random.integers(1, 4))] = random.choice([1, -1, spread])
    elif kind == 3:
        noise = random.normal(right.mean(), spread, right.shape) - right
    else:
        noise = random.permutation(right.ravel()).reshape(right.shape) - right.astype(float)
    return right + (np.rint(noise).astype(int) if is_integer_valued else noise.astype(right.dtype))
