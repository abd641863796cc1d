"""`--check`: whether another program's result is right, and if not, why.

Our values are called *expected*, and the other program's *actual*. Read the modules in this order:

1. `verdict` is the way in. Its `check` goes through all the steps below, and `folder` calls it for each file of a dump.
2. `actual` reads the file's values in the expected shape, and `comparison` pairs them with one stage of the network.
3. `tolerance` and `gradient_tolerance` work out the `interval` in which a correct value may lie, given rounding.
4. `differences` counts the values outside of their intervals, and `patterns` says in words where they are.
5. `search` looks for a `change` to our computation, or a few of them, that reproduces the file. It takes its candidates
   from `causes`, and tries each on a small `sample` first.
"""
