"""What pointing at each cell of a figure must light and say, worked out with plain loops."""

import re
from collections import defaultdict
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest

from convcli import conv_steps, pool_steps
from tests import cases, reference

KINDS = ["conv", "transposed", "max", "median", "avg"]
_FUNCTIONS = {"max": lambda *values: max(values), "median": lambda *values: sorted(values)[len(values) // 2]}


class Seen(NamedTuple):
    """What the figure shows while one cell is pointed at."""

    lit: set
    lines: list
    letters: dict


class Term(NamedTuple):
    """One term of a result. `factors` are the cells that are read, and `via` is the cell of col or dcol."""

    factors: list
    via: tuple | None
    result: tuple
    value: float


def assert_adds_up(sentence):
    """If a sentence ends with a whole sum and its result, work that out. It must be exact unless it says "≈"."""
    match = re.search(r"(?:[=≈:] |becomes )((?:max|median)?[-\d(][-\d.,()+×/ ]*) ([=≈]) (\S+)$", sentence)
    if match:
        tolerance = 0.02 if match[2] == "≈" else 1e-6
        value = eval(match[1].replace("×", "*"), dict(_FUNCTIONS))
        assert value == pytest.approx(float(match[3]), rel=tolerance, abs=tolerance), sentence


def name_of(key):
    return f"{key[0]}{[0, *key[1:]]}"


class Example:
    """A layer with random integers, its figure, and every term of its results."""

    def __init__(self, kind, is_backward, channels, lengths, size, window, random):
        self.kind, self.is_backward = kind, is_backward
        self.is_pooling = kind not in ("conv", "transposed")
        window = dict(window)
        if kind == "transposed":
            window["mode"] = "zeros"
        elif self.is_pooling and window["mode"] == "zeros" and not self._has_cells(lengths, size, window):
            window["mode"] = "edge"
        self.windows = windows = reference.Windows((1, 1, *lengths), size, **window)
        self.pad = window["pad"]

        # The window slides over `large`, and `small` has a value for each of its positions.
        large = random.integers(-9, 9, (1, channels, *lengths))
        small = random.integers(-9, 9, (1, channels, *windows.outputs))
        self.w = random.integers(-3, 4, (channels, channels, *size))
        x, dout = (small, large) if kind == "transposed" else (large, small)
        self.tensors = {"input": x[0], "dout": dout[0], "kernel": self.w}
        settings = cases.our_settings(window) | {"layout": "channels_first", "dout": dout if is_backward else None}
        if self.is_pooling:
            self.steps = pool_steps(x, size, mode=kind, **settings)
        elif kind == "conv":
            self.steps = conv_steps(x, self.w, kernel_layout=cases.torch_order(len(size)), **settings)
        else:
            spans = [(side - 1) * gap + 1 for side, gap in zip(size, windows.dilation, strict=True)]
            extra = (np.add(lengths, np.sum(self.pad, 1)) - spans) % windows.stride
            order = cases.torch_order(len(size), "io")
            self.steps = conv_steps(
                x, self.w, transposed=True, output_padding=extra.tolist(), kernel_layout=order, **settings
            )
        self.figure = self.steps._figure()

        self.copies = {}
        """For each cell of a padded tensor or of col, the cell whose value it has. Constant padding has none."""
        for tensor, channel in product(("input", "output", "dout", "dx"), range(channels)):
            for padded in reference.cells(*map(len, windows.sources)):
                source = [int(sources[place]) for sources, place in zip(windows.sources, padded, strict=True)]
                cell = [place - before for place, (before, _) in zip(padded, self.pad, strict=True)]
                if min(source) >= 0 and (tensor in ("input", "dx")) != (kind == "transposed"):
                    self.copies[tensor, channel, *cell] = (tensor, channel, *source)
        self.terms = []
        for position, channel in product(reference.cells(*windows.outputs), range(channels)):
            if self.is_pooling:
                self._add_pooling_terms(position, channel)
            else:
                for filter, (tap, source) in product(range(channels), windows.taps(position)):
                    self._add_products(position, filter, channel, tap, source)

    @staticmethod
    def _has_cells(lengths, size, window):
        windows = reference.Windows((1, 1, *lengths), size, **window)
        return all(any(cell for _, cell in windows.taps(position)) for position in reference.cells(*windows.outputs))

    def _under(self, tensor, channel, position, tap, source):
        """Give the key of the cell under a tap, which may be padding, and its value."""
        windows = self.windows
        axes = zip(position, tap, windows.stride, windows.dilation, self.pad, strict=True)
        key = (tensor, channel, *(place * stride + offset * gap - pad[0] for place, offset, stride, gap, pad in axes))
        if source is None:
            return key, 0
        return key, self.tensors[tensor][channel, *source] if tensor in self.tensors else None

    def _add_products(self, position, filter, channel, tap, source):
        weight_key, weight = ("kernel", filter, channel, *tap), self.w[filter, channel, *tap]
        via = ("dcol" if self.is_backward else "col", *position, channel, *tap)
        is_transposed = self.kind == "transposed"
        small, large = ("input", "dout") if is_transposed else ("dout", "input")
        small_key, small_value = (small, filter, *position), self.tensors[small][filter, *position]
        large_key, large_value = self._under(large, channel, position, tap, source)
        result = "dx" if self.is_backward else "output"
        if is_transposed == self.is_backward:  # Each window gives one result.
            self.copies[via] = self.copies.get(large_key, large_key)
            self.terms.append(Term([large_key, weight_key], via, (result, filter, *position), large_value * weight))
        else:
            target, _ = self._under(result, channel, position, tap, source)
            self.terms.append(Term([small_key, weight_key], via, self.copies.get(target, target), small_value * weight))
        if self.is_backward:
            self.terms.append(Term([small_key, large_key], None, ("dW", *weight_key[1:]), small_value * large_value))

    def _add_pooling_terms(self, position, channel):
        members = [(tap, source) for tap, source in self.windows.taps(position) if source]
        cells = [self._under("input", channel, position, tap, source) for tap, source in members]
        values = [value for _, value in cells]
        winner = None if self.kind == "avg" else values.index(_FUNCTIONS[self.kind](*values))
        for index, ((tap, source), (key, value)) in enumerate(zip(members, cells, strict=True)):
            share = 1 / len(members) if winner is None else int(index == winner)
            if not self.is_backward:
                via = ("col", *position, channel, *tap)
                self.copies[via] = self.copies[key]
                self.terms.append(Term([key], via, ("output", channel, *position), value * share))
            elif share:
                gradient = self.tensors["dout"][channel, *position] * share
                target = ("dx", channel, *map(int, source))
                self.terms.append(
                    Term([("dout", channel, *position)], ("dcol", *position, channel, *tap), target, gradient)
                )

    def check(self, observed):
        """Check what was seen for every cell of the figure."""
        figure = self.figure
        self.boxes = {box.key: box for box in figure.every_box()}
        assert observed.keys() == self.boxes.keys()
        self.totals = defaultdict(float)
        for term in self.terms:
            self.totals[term.result] += term.value
            self.totals[term.via] += term.value
        # A figure of a large layer has only some positions, and each of its terms has a cell at such a position.
        positions = {key[2:] for key in self.boxes if key[0] == self._tensor_of_positions()}
        self.drawn = [term for term in self.terms if self._position_of(term) in positions]
        results = {box.key for panel in figure.panels() if panel.role == "result" for box in panel.every_box()}

        for key, seen in observed.items():
            seen = seen._replace(lit=seen.lit & self.boxes.keys())
            assert key in seen.lit
            for line in seen.lines:
                assert_adds_up(line)
            if key[0] in ("col", "dcol") and key in results:
                self._check_product(key, seen)
            elif key in results and not self.boxes[key].is_padding:
                self._check_result(("output", *key[1:]) if key[0] == "sums" else key, seen)
            elif key in results:
                source = self.copies.get(key)
                assert seen.lines[0].endswith(f"{name_of(source)}." if source else "is dropped.")
            elif self.is_pooling and self.is_backward:
                self._check_backward_pooling(key, seen)
            else:
                self._check_uses(key, seen)

    def _tensor_of_positions(self):
        return "input" if self.kind == "transposed" else "dout" if self.is_backward else "output"

    def _position_of(self, term):
        return term.via[1 : 1 + len(self.pad)] if term.via else term.factors[0][2:]

    def _shown(self, keys):
        return {key for key in keys if key in self.boxes}

    def _check_result(self, key, seen):
        """A result lights its terms, and its sum ends with its value."""
        name = f"dW{list(key[1:])}" if key[0] == "dW" else name_of(key)
        assert re.match(rf"{re.escape(name)} [=≈] ", seen.lines[-1])
        assert float(seen.lines[-1].split()[-1]) == pytest.approx(self.totals[key], rel=0.01, abs=1e-3)
        terms = [term for term in self.drawn if term.result == key]
        if self.is_pooling and self.is_backward:
            assert {lit for lit in seen.lit if lit[0] == "dout"} == {term.factors[0] for term in terms}
            for term in terms:
                position = self._position_of(term)
                window = [self._under("input", key[1], position, *member)[0] for member in self.windows.taps(position)]
                assert seen.lit >= self._shown(window)
            return
        expected = self._shown(cell for term in terms for cell in (*term.factors, term.via))
        other_lit = {lit for lit in seen.lit - expected if not self.boxes[lit].is_padding}
        assert seen.lit >= expected and other_lit <= {key, ("sums", *key[1:])}
        if seen.letters:
            # Exactly the cells that are multiplied together share a letter, within one filter.
            firsts, seconds = ({term.factors[side] for term in terms} & self.boxes.keys() for side in (0, 1))
            letters = {cell: set(re.findall(r"[a-z]\d*", text)) for cell, text in seen.letters.items()}
            paired = {
                (first, second)
                for first, second in product(firsts, seconds)
                if letters[first] & letters[second] and (key[0] == "dW" or first[1] == second[1])
            }
            assert paired == {tuple(term.factors) for term in terms if self.boxes.keys() >= set(term.factors)}
        elif (self.kind == "transposed") != self.is_backward and key[0] != "dW":
            assert len({term.via for term in terms}) <= 1

    def _check_product(self, key, seen):
        """A cell of col or dcol that is computed says its own value, and where that is added."""
        terms = [term for term in self.drawn if term.via == key]
        value = re.findall(r"-?[\d.]*\d(?=$|, because)", seen.lines[0])[-1]
        assert float(value) == pytest.approx(self.totals[key], rel=0.01, abs=1e-3)
        if not terms:
            assert self.is_pooling and len(seen.lines) == 1
            return
        result = terms[0].result
        assert seen.lines[1].endswith(f"added to {name_of(result)}." if result in self.copies else "dropped.")
        factors = self._shown(factor for term in terms for factor in term.factors)
        assert {lit for lit in seen.lit if lit[0] in {factor[0] for factor in factors}} == factors
        assert seen.lit >= self._shown([result])

    def _check_backward_pooling(self, key, seen):
        if key[0] == "dout" and self.kind != "avg":
            (term,) = (term for term in self.drawn if term.factors == [key])
            assert seen.lines[-1].startswith(f"So {name_of(key)} = ")
            assert seen.lines[-1].endswith(f" goes to {name_of(term.result)}.")
        elif key[0] == "dout":
            count = sum(term.factors == [key] for term in self.drawn)
            assert seen.lines[0].startswith(name_of(key)) and f"among the {count} cell" in seen.lines[0]
        elif not self.boxes[key].is_padding:
            self._check_result(("dx", *key[1:]), seen)

    def _check_uses(self, key, seen):
        """Any other cell lights exactly the results that it goes into, and names or counts them."""

        def is_used(term):
            return key == term.via or any(key in (factor, self.copies.get(factor)) for factor in term.factors)

        def real(keys):
            return {key for key in self._shown(keys) if not self.boxes[key].is_padding}

        expected = real(term.result for term in self.drawn if is_used(term))
        assert {lit for lit in real(seen.lit) if lit[0] in ("output", "dx", "dW")} == expected
        text = " ".join(seen.lines)
        assert ("is not used" in text) == (not expected)
        for result in expected:
            count = sum(other[0] == result[0] for other in expected)
            name = f"dW{list(result[1:])}" if result[0] == "dW" else name_of(result)
            assert name in text or f"{count} cells of {result[0]}" in text
        original = self.copies.get(key, key)
        if original != key:
            assert f"is a copy of {name_of(original)}." in text or "is a copy of a padding cell" in text
            assert ("a padding cell" in text) == (original not in self.copies)
        elif not self.boxes[key].is_padding:
            assert text.startswith(f"kernel{list(key[1:])}" if key[0] == "kernel" else name_of(key))
