"""Finds the tables of fused operators, which have a module for each family."""

import importlib
import os
import pkgutil


def families(package):
    """Return the modules that have `CASES`, or those that `PROBE_TEST_FAMILIES=a,b` names."""
    wanted = os.environ.get("PROBE_TEST_FAMILIES")
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = {module.name for module in found}
    chosen = sorted(names & set(wanted.split(",")) if wanted else names)
    modules = [importlib.import_module(f"{package}.{name}") for name in chosen]
    return [module for module in modules if hasattr(module, "CASES")]
