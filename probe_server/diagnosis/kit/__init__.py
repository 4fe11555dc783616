"""The scripts that are copied into each reproducer. They import only torch, and each other."""
