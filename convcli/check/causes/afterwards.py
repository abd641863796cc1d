"""What may be done to a correct result afterwards: an activation, a factor, a lossy way to store it, or another order.

Each family looks at a sample, and suggests the changes that could explain it. The search then tests them.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cache, partial, reduce
from math import prod

import numpy as np

from convcli.check.causes.arithmetic import HALF_PRECISION_TOOLS, as_bfloat16, as_float16
from convcli.check.causes.settings import ACTIVATIONS
from convcli.check.change import COMMON, LESS_COMMON, RARE, VERY_RARE, Change, Effect, indices
from convcli.check.interval import Interval, finite_abs
from convcli.check.sample import Sample
from convcli.engine.arrays import Array, Readable
from convcli.engine.rounding import ROUNDINGS
from convcli.engine.tiles import Tile
from convcli.engine.word_type import WordType
from convcli.geometry import Shape
from convcli.layers import activations
from convcli.layers.activations import LINEAR, Activation, Function
from convcli.notation import commas, counted

_FLOAT64_EPSILON = 2.0**-52
_MAX_SHIFT = 24
_MAX_PERMUTED_CHANNELS = 2048
_MAX_LAG = 4096
_LAG_VOTERS = 7

_ACTIVATION_COSTS = {"relu": COMMON, "relu6": RARE, "sigmoid": RARE, "tanh": RARE}
_ROUNDINGS = {
    "half-even": ("values are rounded to integers", "", 0.5),
    "half-up": (
        "values are rounded to integers, and halves are rounded up",
        "adding a half before a shift or a cast",
        0.6,
    ),
    "half-away": ("values are rounded to integers, and halves are rounded away from 0", "C's round", 0.7),
    "trunc": ("values are truncated: fractions are cut off", "a C cast, astype", 0.8),
    "floor": ("values are rounded down", "a right shift, Python's //", 0.9),
}
"""The explanation, the tools and the cost of each rule."""
_WRAPPING_TOOLS = "scipy.ndimage and NumPy on an integer array, a narrow accumulator in C or RTL"
_SATURATING_TOOLS = "OpenCV's filter2D with ddepth=-1, Pillow, ImageMagick, vips, int8 inference"


def _elementwise(function: Function) -> Effect:
    """The effect that applies a monotonic function to every value."""
    return lambda interval, tile: interval.mapped(function)


def _epsilon(sample: Sample) -> float:
    return max(sample.comparison.epsilon, _FLOAT64_EPSILON)


def _along_channels(values: Array, ndim: int) -> Array:
    """Shape one value per channel so that it broadcasts to (N, C, ...) with this many axes."""
    return values.reshape(-1, *[1] * (ndim - 2))


# An activation.


def added_activation(sample: Sample) -> Iterator[Change]:
    layer = sample.comparison.network.layers[-1]
    is_linear = layer.epilogue.activation.name == LINEAR.name and not layer.description.is_quantized
    if not (sample.comparison.stage.is_output and is_linear):
        return
    file_low, file_high = sample.file.extent
    for name in ACTIVATIONS:
        activation, low, high = _activation_with_range(name)
        if file_low < low or file_high > high or (sample.file.is_integer_valued and not activation.keeps_integers):
            continue
        if activation.keeps_integers and low <= sample.expected.min() and sample.expected.max() <= high:
            continue  # It only clamps, and there is nothing to clamp.
        cost = _ACTIVATION_COSTS.get(name, VERY_RARE)
        effect = partial(_activated, activation, _epsilon(sample))
        if layer.description.kind == "pool":  # A pooling has no setting for an activation.
            yield Change(f"the activation {name} is added after the pooling", cost=cost, effect=effect)
        else:
            yield Change(f"the activation {name} is added", {"activation": name}, cost=cost, effect=effect)


@cache
def _activation_with_range(name: str) -> tuple[Activation, float, float]:
    """An activation, with bounds on the values that it can give."""
    activation = activations.activation(name)
    z = np.concatenate([np.linspace(-9, 9, 999), [-1e30, 1e30]])
    values = activation.forward(np.stack([z, np.zeros_like(z)], 1))  # A softmax needs two channels.
    return activation, values.min() - 1e-3, values.max() + 1e-3


def _activated(activation: Activation, epsilon: float, interval: Interval, tile: Tile) -> Interval:
    if activation.keeps_integers:
        return interval.mapped(activation.forward)
    plain = interval.with_slack_in_bounds()
    z = plain.values.astype(np.float64)
    values = activation.forward(z)
    low, high = activation.reach(plain.low.astype(np.float64), plain.high.astype(np.float64))
    return Interval(values, low, high, slack=epsilon * (8 * finite_abs(values) + 2 * activation.cancelled(z)))


# Factors and offsets.


def factor_and_offset(sample: Sample) -> Iterator[Change]:
    comparison, usable, epsilon = sample.comparison, sample.usable, _epsilon(sample)
    if usable.all() and min(sample.expected.shape) > 1:
        yield from _offset_per_channel(sample)
    file_low, file_high = sample.file.extent
    unclamped = usable & (file_low < sample.actual) & (sample.actual < file_high)
    if unclamped.sum() >= 8:
        usable = unclamped
    yield from _straight_lines(sample.expected[usable], sample.actual[usable], epsilon)
    if comparison.stage.is_gradient:
        yield from _mean_for_sum(comparison.network.output.shape, epsilon)
    elif sample.expects_integers and sample.file.is_integer_valued and not sample.changes:
        yield from _right_shifts(finite_abs(sample.expected).max(), max(abs(file_low), abs(file_high)))


def _offset_per_channel(sample: Sample) -> Iterator[Change]:
    errors = sample.actual - sample.expected
    offsets = errors.mean(1, keepdims=True)
    if not np.abs(errors - offsets).max() < 1e-3 * np.ptp(offsets):
        return
    slack = 4 * _epsilon(sample) * sample.largest_actual
    offsets = np.where(np.abs(offsets - np.rint(offsets)) <= slack, np.rint(offsets), offsets)
    listed = ", ".join(f"{offset:+.5g}" for offset in offsets.flat[:4])
    if offsets.size > 4:
        listed += ", ..."
    addend = _along_channels(offsets, len(sample.comparison.shape))
    yield Change(
        f"each channel differs by a constant ({listed}): the bias is wrong, or added more than once",
        cost=1.9,
        effect=lambda interval, tile: interval.mapped(lambda values: addend + values).widened(slack),
        fitted_numbers=offsets.size,
    )


def _straight_lines(expected: Array, actual: Array, epsilon: float) -> Iterator[Change]:
    """Guess `actual = factor * expected + offset`: with a factor alone, with an offset alone, and with both."""
    if len(expected) < 3:
        return
    centred_expected = expected - expected.mean()
    centred_actual = actual - actual.mean()
    variance = centred_expected @ centred_expected
    covariance = centred_expected @ centred_actual
    is_correlated = covariance**2 >= 0.9 * variance * (centred_actual @ centred_actual)
    if not covariance or not is_correlated:
        return
    slope = covariance / variance
    guesses = [(factor, 0.0) for factor in _simple_numbers_near(expected @ actual / (expected @ expected))]
    guesses += [(1.0, offset) for offset in _simple_numbers_near((actual - expected).mean())]
    guesses.append((slope, actual.mean() - slope * expected.mean()))

    slack = 1e-3 * np.abs(actual).max()
    if (actual == np.rint(actual)).all():  # The values may have been rounded, and an offset below 1 is only that.
        slack += 1
        guesses = [(factor, offset) for factor, offset in guesses if not 0 < abs(offset) < 1]
    for rank, (factor, offset) in enumerate(guesses):
        predicted = expected * factor + offset
        # A factor that only makes up for rounding explains nothing.
        is_noticeable = np.abs(predicted - expected).max() > 1e-3 * np.abs(expected).max()
        is_integer_offset = factor == 1 and offset != 0 and offset == round(offset)
        if (is_noticeable or is_integer_offset) and np.abs(predicted - actual).max() <= slack:
            cost = 2.5 if offset and factor != 1 else 1.5
            yield _affine(float(factor), float(offset), epsilon, cost + rank / 100)


def _simple_numbers_near(estimate: float) -> list[float]:
    """Numbers near an estimate, simplest first: one over an integer, a power of two, and then more and more digits."""
    if not np.isfinite(estimate) or abs(estimate) < 1e-30:
        return []
    numbers = []
    if abs(estimate) < 0.6:
        numbers += [1 / round(1 / estimate), np.sign(estimate) * 2.0 ** round(np.log2(abs(estimate)))]
    numbers += [float(f"{estimate:.{digits}g}") for digits in (1, 3, 5, 17)]
    return list(dict.fromkeys(numbers))


def _affine(factor: float, offset: float, epsilon: float, cost: float) -> Change:
    """The change that multiplies every value by a factor, and then adds an offset."""
    divisor = round(1 / factor)
    is_division = abs(divisor) > 1 and abs(divisor * factor - 1) < 1e-12

    def transform(values: Array) -> Array:
        scaled = values / divisor if is_division else values * factor
        return scaled + offset

    def effect(interval: Interval, tile: Tile) -> Interval:
        transformed = interval.mapped(transform)
        if interval.is_point and epsilon <= _FLOAT64_EPSILON:  # Both sides work in integers.
            return transformed
        size = np.nan_to_num(np.abs(transformed.high), posinf=0) + abs(offset) + abs(factor) * interval.abs_sums
        return transformed.widened(4 * epsilon * size)

    operations = []
    settings = {"bias": offset} if offset else {}
    if factor != 1:
        operations.append(f"divided by {divisor}" if is_division else f"multiplied by {factor:.7g}")
        settings["scale"] = factor
    if offset:
        operations.append(f"{'increased' if offset > 0 else 'decreased'} by {abs(offset):.7g}")
    explanation = f"every value is {' and '.join(operations)}"
    tools = "torchvision's ToTensor, Keras's Rescaling" if divisor == 255 else ""
    return Change(explanation, settings, tools, cost, effect=effect, fitted_numbers=len(operations))


def _mean_for_sum(output_shape: Shape, epsilon: float) -> Iterator[Change]:
    """A gradient of a loss that is a mean, where the expected one is that of a sum."""
    images, channels, *sides = output_shape
    counts = {images * channels * prod(sides): "all outputs"}
    counts[images * prod(sides)] = "the batch and the positions"
    counts[images] = "the batch"
    for count, averaged in counts.items():
        if count > 1:
            change = _affine(1 / count, 0, epsilon, COMMON)
            explanation = f"the loss is a mean over {averaged}, not a sum: {change.explanation}"
            yield change._replace(explanation=explanation, fitted_numbers=0)


def _right_shifts(largest_expected: float, largest_actual: float) -> Iterator[Change]:
    """Every plausible shift. A shifted sum may wrap or saturate so often that no sample shows its factor."""
    ratio = min(largest_expected / (largest_actual + 1), 2**_MAX_SHIFT)
    lost_bits = int(np.log2(2 * ratio + 1))
    for bits in range(1, min(_MAX_SHIFT, lost_bits + 2)):
        explanation = f"every value is divided by {2**bits} and rounded down: a right shift by {bits}"
        effect = _elementwise(partial(_shifted_right, bits))
        yield Change(explanation, {"right_shift": bits}, cost=1.4, effect=effect, fitted_numbers=0.5)


def _shifted_right(bits: int, values: Array) -> Array:
    return values // 2**bits


# Storing the result in a type that cannot hold it.


def rounding_to_integers(sample: Sample) -> Iterator[Change]:
    if sample.file.is_integer_valued and not (sample.expects_integers or sample.comparison.is_stretched):
        for rule, (explanation, tools, cost) in _ROUNDINGS.items():
            settings = {"dtype": "int32"} if rule == "half-even" else {"dtype": "int32", "rounding": rule}
            yield Change(explanation, settings, tools, cost, effect=partial(_rounded, rule))


def _rounded(rule: str, interval: Interval, tile: Tile) -> Interval:
    """An exact tie has to go the rule's way, or any noise would pass for rounding."""
    return interval.rounded(ROUNDINGS[rule].of_floats, exact_at=0.5 if rule.startswith("half") else None)


def overflow(sample: Sample) -> Iterator[Change]:
    low, high = sample.file.extent
    if not (sample.file.is_integer_valued and sample.expects_integers):
        return
    if low <= sample.expected.min() and sample.expected.max() <= high:
        return
    for word, cost in _types_that_hold(int(low), int(high)):
        explanation = f"the sums wrap around in {word}"
        if word.kind == "uint":
            explanation += ", or signed values are read as unsigned"
        settings = {"dtype": str(word), "overflow": "wrap"}
        yield Change(explanation, settings, _WRAPPING_TOOLS, cost, effect=partial(_wrapped, word))
        bottom, top = word.extent
        if int(high) == top or int(low) == bottom < 0:  # A floor of 0 alone is a relu.
            explanation = f"the sums are saturated (clamped) to {word}, {bottom}..{top}"
            settings = {"dtype": str(word), "overflow": "saturate"}
            effect = _elementwise(partial(np.clip, min=bottom, max=top))
            yield Change(explanation, settings, _SATURATING_TOOLS, cost + 0.05, effect=effect)


def _types_that_hold(low: int, high: int) -> Iterator[tuple[WordType, float]]:
    """The narrowest usual integer type for this range, and the narrowest of any width, each with its cost."""
    magnitude_bits = max(high, ~low).bit_length()
    kinds = ("uint", "int") if low >= 0 else ("int",)
    for kind in kinds:
        sign_bits = 1 if kind == "int" else 0
        fewest_bits = max(2, magnitude_bits + sign_bits)
        usual_bits = next((bits for bits in (8, 16, 32) if bits >= fewest_bits), fewest_bits)
        for bits in dict.fromkeys((usual_bits, fewest_bits)):
            cost = COMMON if bits == usual_bits else 1.15
            if kind == "int" and low >= 0:
                cost += 0.2
            if bits < 63:
                yield WordType(kind, bits), cost


def _wrapped(word: WordType, interval: Interval, tile: Tile) -> Interval:
    return interval.wrapped(word)


def uint8_for_int8(sample: Sample) -> Iterator[Change]:
    comparison, file = sample.comparison, sample.file
    is_int8_output = comparison.stage.is_output and str(comparison.network.output.word) == "int8"
    if is_int8_output and file.is_integer_valued and file.extent[1] < 128:
        # The file was read as int8, so adding 128 shows as a flip of the top bit.
        effect = _elementwise(lambda values: np.where(values < 0, values + 128.0, values - 128.0))
        explanation = "the values are uint8 instead of int8: 128 is added to each one"
        yield Change(explanation, tools="uint8 kernels", cost=1.2, effect=effect)


def lost_digits(sample: Sample) -> Iterator[Change]:
    if sample.file.is_integer_valued or not sample.is_near:
        return
    values = sample.file.sampled_values
    for name, narrow, settings in (("float16", as_float16, {"dtype": "float16"}), ("bfloat16", as_bfloat16, {})):
        if (narrow(values) == values).all():
            explanation = f"the result is stored as {name}"
            yield Change(explanation, settings, HALF_PRECISION_TOOLS, cost=0.8, effect=_elementwise(narrow))
    if decimals := _printf_precision(values, "f"):
        explanation = f"the file holds only {decimals} decimals"
        effect = _elementwise(partial(_printed, f"%.{decimals}f"))
        yield Change(explanation, {"atol": 10.0**-decimals, "rtol": 1e-5}, "printf's %f", cost=0.7, effect=effect)
    decimals = _printf_precision(values, "e")
    if decimals > 1:
        explanation = f"the file holds only {decimals + 1} significant digits"
        effect = _elementwise(partial(_printed, f"%.{decimals}e"))
        yield Change(explanation, {"rtol": 10.0**-decimals, "atol": 1e-5}, "printf's %g", cost=0.9, effect=effect)


def _printf_precision(values: Array, style: str) -> int:
    """The fewest decimals with which %f or %e prints the values exactly, or 0 if that takes more than 8."""
    for decimals in range(9):
        if all(float(f"{value:.{decimals}{style}}") == value for value in values[:50].tolist()):
            return decimals
    return 0


def _printed(printf_format: str, values: Array) -> Array:
    """The values after they have been printed and read back."""
    return np.array([float(printf_format % value) for value in values.ravel().tolist()]).reshape(values.shape)


# Values that are missing, or in another place.


def skipped_border(sample: Sample) -> Iterator[Change]:
    comparison = sample.comparison
    x, interior = comparison.network.x, comparison.interior
    if not comparison.stage.is_output or interior.shape == comparison.shape or not all(interior):
        return
    if (sample.actual == 0).any():
        explanation = "the border is not computed: it is left at zero"
        effect = partial(_with_border, interior, None)
        yield Change(explanation, tools="a loop over the inner cells only", cost=LESS_COMMON, effect=effect)
    if x.shape == comparison.shape:
        explanation = "the border is not computed: it is copied from the input"
        effect = partial(_with_border, interior, x)
        yield Change(explanation, tools="Pillow's ImageFilter.Kernel", cost=LESS_COMMON, effect=effect)


def _with_border(interior: Tile, border: Readable | None, interval: Interval, tile: Tile) -> Interval:
    """Outside of the interior, expect the values of `border`, or else zeros."""
    inside_along_axes = (
        (side.start <= index) & (index < side.stop) for index, side in zip(indices(tile), interior, strict=True)
    )
    inside = reduce(np.logical_and, inside_along_axes)
    return interval.where(inside, 0 if border is None else border[tile.slices])


def wrong_channels(sample: Sample) -> Iterator[Change]:
    channels = len(sample.expected)
    if channels == 1:
        return
    if not sample.actual[-1].any():
        all_but_last = _along_channels(np.arange(channels) < channels - 1, len(sample.comparison.shape))
        yield Change(
            "the last output channel is left at zero",
            tools="a loop that stops one step too early",
            cost=LESS_COMMON,
            effect=lambda interval, tile: interval.where(all_but_last, 0),
        )
    backwards = np.flip(np.arange(channels))
    explanation = "the output's channels are in reverse order (BGR)"
    yield Change(explanation, tools="OpenCV's imwrite", cost=1.4, effect=_in_channel_order(backwards))
    order = _matching_channels(sample)
    if order is not None and not np.array_equal(order, backwards):
        explanation = f"the output's channels are permuted, and come in the order {commas(order[:16].tolist())}"
        if channels > 16:
            explanation += ",..."
        yield Change(explanation, cost=1.6, effect=_in_channel_order(order), fitted_numbers=channels / 4)


def _in_channel_order(order: Array) -> Effect:
    return lambda interval, tile: interval.with_channel_order(order)


def _matching_channels(sample: Sample) -> Array | None:
    """For each actual channel, the nearest expected one. It is None unless that is a new order of all the channels."""
    channels = len(sample.expected)
    if not 2 < channels <= _MAX_PERMUTED_CHANNELS:
        return None
    usable_columns = sample.usable.all(0)
    expected = np.where(usable_columns, sample.expected, 0)
    actual = np.where(usable_columns, sample.actual, 0)
    distances = (expected**2).sum(1) - 2 * actual @ expected.T  # squared, apart from a constant in each row
    unmoved = np.arange(channels)
    # Channels that look alike here, such as dead ones, keep their places.
    order = np.where(distances.diagonal() <= distances.min(1), unmoved, distances.argmin(1))
    is_permutation = len(set(order.tolist())) == channels
    return order if is_permutation and (order != unmoved).any() else None


def axis_order(sample: Sample) -> Iterator[Change]:
    yield from sample.comparison.axis_mixups


def lagging_stream(sample: Sample) -> Iterator[Change]:
    """A dump that starts or ends at the wrong word."""
    file, comparison = sample.file, sample.comparison
    if comparison.is_picture or not sample.probes or not file.may_be_stream_of(comparison.user_shape):
        return
    lags = _likely_lags(sample)
    surplus = file.words.size - prod(comparison.shape)
    if surplus:  # All the words that are extra or missing may be at one end.
        lags = lags | {0, surplus}
    for lag in sorted(lags, key=abs):
        if abs(lag) <= max(2, file.words.size // 4):
            yield _lagging(lag, surplus)


def _likely_lags(sample: Sample) -> set[int]:
    """Look for the most unusual expected values among the file's words. Each votes for the lags where it is."""
    words, expected = sample.file.words, sample.expected
    rounding = 0.5 if sample.file.is_integer_valued else 0.0
    unusual_first = np.argsort(-np.abs(np.nan_to_num(expected - np.median(expected))), axis=None)
    votes: Counter[int] = Counter()
    for index in unusual_first[:_LAG_VOTERS]:
        position = sample.position_in_file(int(index))
        value = expected.flat[index]
        start = max(0, position - _MAX_LAG)
        matches = np.abs(words[start : position + _MAX_LAG] - value) <= 1e-4 * abs(value) + rounding
        if np.count_nonzero(matches) < _MAX_LAG / 16:
            votes.update((np.flatnonzero(matches) + start - position).tolist())
    return {lag for lag, count in votes.most_common(2) if lag and count > _LAG_VOTERS / 2}


def _lagging(lag: int, surplus: int) -> Change:
    phrases = []
    if lag:
        phrases.append(f"the output is {'late' if lag > 0 else 'early'} by {counted(abs(lag), 'value')}")
    if surplus and surplus != lag:
        phrases.append(f"the file is {counted(abs(surplus), 'value')} too {'long' if surplus > 0 else 'short'}")
    explanation = ", and ".join(phrases)
    if lag:  # A lag leaves some words unexplained, so it costs more than another order of the channels.
        tools = "a pipeline's latency, or a 'valid' signal with the wrong timing"
        return Change(explanation, tools=tools, cost=1.7, lag=lag, fitted_numbers=1)
    tools = "a simulation that ends at the wrong time"
    return Change(explanation, tools=tools, cost=LESS_COMMON, lag=0, fitted_numbers=0.25)
