"""Each of the device's own operators: honest, and then with a fault.

Each module here with `CASES` is a family. It has:

- `CASES`: for a name, a function of a `tensors.Maker` that calls operators.
- `SUSPECTS`: for a case, its operators, and the kernel outputs to plant a fault in, one at a time,
  as in `aclnnRmsNorm@01`. Kernels that stand in for each other on different chips are joined by a
  slash.
- `REFUSED`, if there are any: for a chip, the cases that torch_npu's wrappers refuse there. A case
  that is refused in one dtype is named with it, as in `rotary float32`.
- `TRIED_ELSEWHERE`, if there are any: the operators whose faults another test plants.
"""
