"""Reading dumps, msprobe's and our own. Only `tensor_files` needs a framework, when it loads."""
