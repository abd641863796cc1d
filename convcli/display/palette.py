"""The colours of inputs, weights, results and gradients. Tables and figures share them."""

from typing import Literal, NamedTuple

Role = Literal["", "input", "weights", "result", "gradient"]
"""The part that a number plays in a sum. It decides the number's colour.

In a sentence, "result" marks only computed values, and never their names: the 85 of "output[1, 1] = 85".
"""


class RoleColours(NamedTuple):
    """The colours of the numbers that have one role, such as the weights."""

    ink: str
    """The colour of text."""
    outline: str
    """The outline of a highlighted box."""
    tint: str
    """The fill of a highlighted box."""


# These are Okabe and Ito's hues and Tol's indigo, which colour-blind readers can tell apart.
# A highlighted box also has an outline or brackets, so that colour is not the only cue.
ROLE_COLOURS: dict[Role, RoleColours] = {
    "input": RoleColours("#0063a0", "#0072b2", "#d3e8f7"),
    "weights": RoleColours("#a35a00", "#e69f00", "#fdebc3"),
    "result": RoleColours("#00704f", "#009e73", "#cdeee2"),
    "gradient": RoleColours("#332288", "#332288", "#d5ccf2"),
}

# A terminal may be dark or light, so text without a fill gets a mid tone of the same hue.
MID_TONES: dict[Role, str] = {"input": "#0087d7", "weights": "#c87800", "result": "#009e73", "gradient": "#875fff"}
