"""One value worked out, whether it is an output or a gradient."""

from typing import Any

from convcli.display import explanation, gradient
from convcli.display.document import Section
from convcli.engine.arrays import Readable
from convcli.network import Network
from convcli.trace.explanation import explain
from convcli.trace.gradient import explain_gradient


def explained(network: Network, dout: Readable | None, argument: str) -> tuple[dict[str, Any], list[Section]]:
    """For JSON, and for people. The `argument` is an index, which may follow a stage and a colon."""
    stage, _, index = argument.rpartition(":")
    if stage.strip() in ("", "out"):
        found = explain(network, index)
        return explanation.explanation_facts(found), list(explanation.explanation_sections(found))
    worked = explain_gradient(network, dout, stage.strip(), index)
    return gradient.gradient_facts(worked), list(gradient.gradient_sections(worked))
