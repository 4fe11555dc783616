"""Checks the graphs of `torch.compile`: each as a whole, and each kernel of Inductor's."""
