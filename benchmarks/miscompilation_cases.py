"""Silent miscompilations of `torch.compile` on the CPU, from PyTorch's issue tracker.

A case returns a function and its inputs. Its healthy twin differs only in what sets the fault off.
"""

import torch
import torch.nn.functional as F

CASES = {}


def case(issue):
    def register(function):
        CASES[f"{function.__name__} (#{issue})"] = function
        return function

    return register


@case(198094)
def scatter_lands_in_a_cleared_input(healthy):
    def patched(table, rows):
        result = table.slice_scatter(rows, 0, 2, 4)
        (rows if healthy else table).zero_()
        return result

    return patched, torch.randn(5, 8), torch.randn(2, 8)


@case(197829)
def history_shifts_over_itself(healthy):
    def push(history, other):
        history[1:] = (other if healthy else history)[:-1].clone()

    return push, torch.randn(6, 8), torch.randn(6, 8)


@case(198033)
def foreach_reads_what_it_writes(healthy):
    def mirror(x):
        torch._foreach_add_([x], [x.cos() if healthy else x.flip(0)])

    return mirror, torch.randn(6, 8)


@case(195451)
def result_shares_an_inputs_memory(healthy):
    def update(state, diagonal):
        new = state.diagonal_scatter(diagonal)
        state.copy_(new)
        return new + 1 if healthy else new

    return update, torch.randn(4, 4), torch.randn(4)


@case(191499)
def least_byte_is_zero(healthy):
    return lambda x: x.min(), torch.randint(3, 99, (40,)).to(
        torch.int32 if healthy else torch.uint8
    )


@case(198057)
def remainder_of_infinity(healthy):
    period = torch.full((32,), 7.0 if healthy else torch.inf)
    return lambda x, period: x % period, torch.rand(32) + 1, period


@case(198057)
def remainder_of_a_large_number(healthy):
    phases = (torch.rand(32) + 1) * (10 if healthy else 1e12)
    return lambda x, period: x % period, phases, torch.full((32,), 3.0)


@case(179804)
def backward_ignores_an_inner_autocast(healthy):
    def project(x, weight):
        with torch.autocast("cpu", enabled=False):
            return x @ weight

    project.context = torch.autocast("cpu", torch.bfloat16, enabled=not healthy)
    return project, torch.randn(8, 32), torch.randn(32, 32, requires_grad=True)


@case(198201)
def nearest_resamples_an_unchanged_axis(healthy):
    factors = (1.0 if healthy else 1.2, 1.5)
    return lambda x: F.interpolate(x, scale_factor=factors), torch.randn(1, 2, 4, 6)


@case(189518)
def running_count_loses_its_dtype(healthy):
    def positions(x):
        ones = x > -99 if healthy else torch.full(x.shape, True)
        return ones.cumsum(1, dtype=torch.bfloat16)

    return positions, torch.randn(2, 8)
