"""The free benchmark: run a call again on perturbed input, and see whether its result holds.

Nothing here knows a framework. `adapter` has what each framework supplies.
"""
