"""The layers. A `Description` is bound to its inputs, which checks everything and gives a `Layer`. See layer.py."""
