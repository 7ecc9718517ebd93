"""The queries and panels that the dashboards are made of, on Grafana's Foundation SDK."""

from itertools import count
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as options

Panel = stat.Panel | timeseries.Panel

_SOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")
_TAG = "prefixserve"
_GRID_COLUMNS = 24


def of_model(name: str) -> str:
    """Return the PromQL selector of a metric, for the models chosen in the dashboard."""
    return f'prefixserve_{name}{{model=~"$model"}}'


def of_worker(name: str) -> str:
    """Return the PromQL selector of a metric, for the chosen models and workers."""
    return f'prefixserve_{name}{{model=~"$model", worker=~"$worker"}}'


def total(series: str, by: str = "") -> str:
    return f"sum by ({by}) ({series})" if by else f"sum({series})"


def rate(series: str, by: str = "", window: str = "$__rate_interval") -> str:
    return total(f"rate({series}[{window}])", by)


def ratio(part: str, whole: str, by: str = "", window: str = "$__rate_interval") -> str:
    return f"{rate(part, by, window)} / {rate(whole, by, window)}"


def percentiles(histogram: str) -> dict[str, str]:
    """Return the queries for a histogram's p50, p95 and p99, by legend."""
    buckets = rate(of_model(f"{histogram}_bucket"), "model, le")
    return {
        f"{{{{model}}}} p{rank}": f"histogram_quantile({rank / 100}, {buckets})"
        for rank in (50, 95, 99)
    }


def figure(title: str, unit: str, description: str, query: str) -> stat.Panel:
    """Return a panel that shows one number."""
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .height(4)
        .color_mode(styles.BigValueColorMode.NONE)
        .graph_mode(styles.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
    )


def graph(title: str, unit: str, description: str, queries: dict[str, str]) -> timeseries.Panel:
    """Return a time-series panel. `queries` are keyed by their legends."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .min(0)
        .height(8)
        .fill_opacity(10)
        .legend(legend.placement(styles.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI))
    )
    for letter, (name, query) in zip(ascii_uppercase, queries.items(), strict=False):
        target = prometheus.Dataquery().ref_id(letter).expr(query).legend_format(name).range()
        panel.with_target(target)
    return panel


def board(uid: str, title: str, rows: dict[str, list[Panel]]) -> dashboard.Dashboard:
    """Return a dashboard of these rows. The panels of a row share its width equally."""
    links = dashboard.DashboardLink("Dashboards").type(options.DashboardLinkType.DASHBOARDS)
    built = (
        dashboard.Dashboard(f"prefixserve: {title}")
        .uid(f"prefixserve-{uid}")
        .tags([_TAG])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(options.DashboardCursorSync.CROSSHAIR)
        .link(links.tags([_TAG]).include_vars(True).keep_time(True))
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
        )
        .with_variable(_choice("model", '{__name__=~"prefixserve_(encoder_)?requests_total"}'))
        .with_variable(_choice("worker", of_model("kv_blocks_capacity")))
    )
    ids = count(1)
    for name, panels in rows.items():
        built.with_row(dashboard.Row(name).id(next(ids)))
        width = _GRID_COLUMNS // len(panels)
        for panel in panels:
            built.with_panel(panel.id(next(ids)).datasource(_SOURCE).span(width))
    return built


def _choice(label: str, series: str) -> dashboard.QueryVariable:
    """Return a drop-down of the values that `label` has in `series`."""
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(_SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(options.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(options.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(options.VariableOption(selected=True, text="All", value="$__all"))
    )
