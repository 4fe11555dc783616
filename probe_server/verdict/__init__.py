"""Measures a call's outputs against the reference, and decides. `judge` is the way in.

For each replay an `OutputChecker` holds a `LazyReference`. Each output becomes an `OutputPair`,
then an `ErrorScan`, a `Decision` and an `OutputVerdict`, which holds its `Row` and any `Fault`.
"""
