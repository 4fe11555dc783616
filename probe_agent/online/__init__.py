"""The online check inside the job: which calls are taken, and their way to the sidecar."""
