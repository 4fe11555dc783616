"""`python -m probe_agent` is `probe-agent`, for `torchrun -m`."""

import sys

from probe_agent.cli.launcher import main

if __name__ == "__main__":
    sys.exit(main())
