"""The kernels, in NumPy. Each follows CANN's manual and op-plugin's call, never our references."""
