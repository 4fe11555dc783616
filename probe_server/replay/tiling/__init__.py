"""Splits a large call into blocks that can be judged apart.

A rule declares a `Tiling`, which names the axes to split. A `Grid` applies one to a call, and
chooses the sizes. A `Block` is one cell of the grid.
"""
