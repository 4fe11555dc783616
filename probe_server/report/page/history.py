"""The whole job's error against its allowance, over steps and ranks."""

from probe_server.report.page import rank_grid, step_chart
from probe_server.report.page.details import PASS
from probe_server.report.page.digest import Digest, merged
from probe_server.report.page.markup import Html, note, tag


def render(digest: Digest) -> Html | None:
    every = [operator.series for operator in digest.operators.values()]
    if not any(every):
        return None
    passing = merged({i: w for i, w in series.items() if w[0] == PASS} for series in every)
    failing = merged({i: w for i, w in series.items() if w[0] != PASS} for series in every)
    legend = (
        tag("span.key.error", "error"),
        tag("span.key.warning", "warning"),
        tag("span.key.pass", "operators that pass"),
    )
    return tag(
        "section",
        tag("h2", "Error against allowance"),
        tag(
            "div.panel",
            tag("div.heading", tag("h4", "By step"), tag("p.legend.dots", *legend)),
            step_chart.render(failing, digest, height=160, backdrop=passing),
            note(
                f"A dot is the worst output of {step_chart.dot_span(digest)}: its error divided by "
                "its allowance. For a pass that is an upper bound. What is off the scale, such as "
                "zero or infinity, is drawn at the edge."
            ),
            rank_grid.render(digest),
        ),
        id="history",
    )
