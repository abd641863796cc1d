"""Telling which axis of given weights is which: from what fits, and never by a guess."""

from convcli.engine.arrays import Array
from convcli.errors import ConvError, MisfitError, setting
from convcli.layers.description import Description
from convcli.layers.layer import ArrayInfo
from convcli.layers.weights import Weights, spelled
from convcli.layout import window_letters
from convcli.notation import counted, times


def usual_orders(description: Description, rank: int) -> tuple[str, str]:
    """PyTorch's and Keras's."""
    window = window_letters(rank)
    return (f"io{window}", f"{window}oi") if description.transposed else (f"oi{window}", f"{window}io")


def order_to_make(description: Description, x: ArrayInfo) -> str:
    """For weights that come from an initializer."""
    torch, keras = usual_orders(description, x.rank)
    return _spelled_order(description, x.rank) or (torch if x.has_layout and not x.channels_last else keras)


def read_weights(kernel: Array, description: Description, x: ArrayInfo) -> Weights:
    """Weights with an axis for the channels, in the one order that the evidence points to."""
    readings = _readings(kernel, description, x)
    fitting = [each for each in readings if _fits(each, description, x)]
    if not fitting:
        raise _misfit(readings, description, x)
    if not description.transposed:
        fitting = [each for each in fitting if len(each.standard) % description.groups == 0] or fitting
    if len(fitting) > 1 and kernel.size > 1:
        fitting = _likeliest(fitting, description, x)
    if len(fitting) > 1 and kernel.size > 1:
        both = " or as ".join(f"{each.axes} ({_described(each)})" for each in fitting)
        choices = " or ".join(setting("kernel_layout", _with_o(each.axes, description, x.rank)) for each in fitting)
        raise ConvError(f"weights of shape {kernel.shape} can be read as {both}", f"Say which with {choices}.")
    return fitting[0]


def require_groups(groups: int, total: int, what: str, error: type[ConvError] = ConvError) -> None:
    if total % groups:
        divisors = [str(number) for number in range(1, min(total, 4096) + 1) if total % number == 0]
        raise error(f"{groups} groups do not divide {what}", f"Groups can be {', '.join(divisors)}.")


def _spelled_order(description: Description, rank: int) -> str | None:
    order = description.parsed("kernel_layout")
    if order and len(order) != rank + 2:
        message = f"kernel layout {order} is for a window of {counted(len(order) - 2, 'axis')}, and this one has {rank}"
        raise MisfitError(message, f"Check {setting('layout')} and {setting('kernel_layout')}.")
    return order


def _readings(kernel: Array, description: Description, x: ArrayInfo) -> list[Weights]:
    orders = list(usual_orders(description, x.rank))
    is_depthwise = description.depthwise and not description.transposed
    if is_depthwise and kernel.ndim == x.rank + 2:
        orders.append(f"i{window_letters(x.rank)}o")  # TFLite's
    spelled_order = _spelled_order(description, x.rank)
    readings = []
    for order in [spelled_order] if spelled_order else orders:
        axes = order if kernel.ndim == len(order) else order.replace("o", "")
        may_be_folded = is_depthwise and (spelled_order or order == orders[1] or "o" not in axes)
        readings.append(
            Weights(kernel, axes, x.rank, bool(may_be_folded) and kernel.shape[axes.index("i")] == x.shape[1])
        )
    return readings


def _fits(weights: Weights, description: Description, x: ArrayInfo) -> bool:
    outputs, inputs = weights.standard.shape[:2]
    if description.transposed:
        return inputs == x.shape[1]
    if description.depthwise:
        return inputs == 1 and outputs % x.shape[1] == 0
    return inputs * description.groups == x.shape[1]


def _likeliest(fitting: list[Weights], description: Description, x: ArrayInfo) -> list[Weights]:
    torch = usual_orders(description, x.rank)[0]
    by_layout = [each for each in fitting if (each.axes in (torch, torch.replace("o", ""))) != x.channels_last]
    clues = [by_layout] if x.has_layout and by_layout else []
    if x.rank == 2 and not (description.transposed or description.depthwise):
        square = [each for each in fitting if len(set(each.standard.shape[2:])) == 1]
        clues += [square] if len(square) == 1 else []
    agree = clues and all(clue[0].axes == clues[0][0].axes for clue in clues)
    return clues[0] if agree else fitting


def _with_o(axes: str, description: Description, rank: int) -> str:
    return next((order for order in usual_orders(description, rank) if order.replace("o", "") == axes), axes)


def _described(weights: Weights) -> str:
    filters, _, *size = weights.standard.shape
    return f"{counted(filters, 'filter')} of {times(size)}" if size else counted(filters, "unit")


def _misfit(readings: list[Weights], description: Description, x: ArrayInfo) -> MisfitError:
    kernel, channels, groups = readings[0].values, x.shape[1], description.groups
    noun = "channel" if x.rank else "value"
    start = f"the input has {counted(channels, noun)}, but weights {kernel.shape}"
    if description.depthwise and not description.transposed:
        window = spelled(window_letters(x.rank))[1:-1]
        forms = f"({window}, {channels}, M), (1, {window}, {channels}*M) or ({channels}*M, 1, {window})"
        return MisfitError(f"{start} are not depthwise ones for them", f"Give {forms}.")
    require_groups(groups, channels, f"the input's {channels} channels", MisfitError)
    factor = 1 if description.transposed else groups
    wanted = " or ".join(f"{each.standard.shape[1] * factor} as {spelled(each.axes)}" for each in readings)
    grouped = f" in {groups} groups" if groups > 1 else ""
    return MisfitError(f"{start}{grouped} need {wanted}", _remedy(readings, description, x))


def _remedy(readings: list[Weights], description: Description, x: ArrayInfo) -> str:
    """Weights that could be depthwise also fit other settings, which would give a wrong result without a word."""
    kernel, channels, window = readings[0].values, x.shape[1], window_letters(x.rank)
    check = f"Check the input's {setting('layout')} and the weights' {setting('kernel_layout')}."
    if description.transposed or kernel.ndim != x.rank + 2 or not x.rank:
        return check
    depthwise = description._replace(depthwise=True, groups=1, kernel_layout=None)
    if any(_fits(each, depthwise, x) for each in _readings(kernel, depthwise, x)):
        instead = f" in place of {setting('groups')}" if description.groups > 1 else ""
        return f"If each channel has filters of its own, give {setting('depthwise', True)}{instead}."
    if kernel.shape[-1] * description.groups == channels:
        return f"If the weights are {spelled(f'o{window}i')}, add {setting('kernel_layout', f'o{window}i')}."
    for each in readings:
        filters, spans = each.standard.shape[:2]
        if spans < channels and channels % spans == 0 and filters % (channels // spans) == 0:
            return f"If each filter reads {spans} of them, add {setting('groups', channels // spans)}."
    return check
