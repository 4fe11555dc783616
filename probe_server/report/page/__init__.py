"""report.html: a job's results for people, in one file that works offline."""

from probe_server.report.page.page import Page, holds_results

__all__ = ["Page", "holds_results"]
