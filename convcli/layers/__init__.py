"""A `Description` of a layer is bound to its inputs, which checks everything and gives a `Layer` of its kind."""
