"""Products of quantised factors. `product` is the one form that each operator is restated in."""
