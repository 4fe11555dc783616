"""Notices the kernels that bypass the dispatcher, and checks those that the user has named."""
