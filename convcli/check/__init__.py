"""Whether another result is right, and why not. `verdict.check` is the way in."""
