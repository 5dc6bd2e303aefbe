"""The kinds of panel that the dashboard has, each in one style."""

import re
from typing import NamedTuple, TypeVar

from grafana_foundation_sdk.builders import (
    barchart,
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    timeseries,
)
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATASOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")

_Panel = TypeVar("_Panel", stat.Panel, timeseries.Panel, bargauge.Panel, barchart.Panel)


class About(NamedTuple):
    title: str
    description: str
    unit: str = "bytes"
    when_empty: str = "No data"


def _described(panel: _Panel, about: About, width: int, height: int) -> _Panel:
    panel.title(about.title).description(about.description).unit(about.unit)
    return panel.no_value(about.when_empty).datasource(DATASOURCE).span(width).height(height)


def _query(expression: str, legend: str, number: int = 0) -> prometheus.Dataquery:
    query = prometheus.Dataquery().expr(expression).legend_format(legend)
    return query.datasource(DATASOURCE).ref_id(chr(ord("A") + number))


def _thresholds(base: str, steps: dict[float, str]) -> dashboard.ThresholdsConfig:
    levels = [models.Threshold(None, base), *(models.Threshold(*step) for step in steps.items())]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(levels)


def _last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _legend() -> common.VizLegendOptions:
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    return legend.placement(styles.LegendPlacement.BOTTOM)


def _tooltip() -> common.VizTooltipOptions:
    tooltip = common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI)
    return tooltip.sort(styles.SortOrder.DESCENDING)


def _paint(panel: _Panel, colors: dict[str, str]) -> _Panel:
    for name, color in colors.items():
        fixed = {"mode": "fixed", "fixedColor": color}
        panel.override_by_name(name, [models.DynamicConfigValue("color", fixed)])
    return panel


def headline(
    about: About, expression: str, legend: str, base: str, steps: dict[float, str]
) -> stat.Panel:
    """One number, with the name of the rank that it belongs to if there is a legend."""
    text = styles.BigValueTextMode.VALUE_AND_NAME if legend else styles.BigValueTextMode.VALUE
    return (
        _described(stat.Panel(), about, 6, 5)
        .with_target(_query(expression, legend).instant())
        .reduce_options(_last_value())
        .text_mode(text)
        .wide_layout(False)
        .graph_mode(styles.BigValueGraphMode.NONE)
        .thresholds(_thresholds(base, steps))
    )


def ranking(about: About, expression: str, legend: str, color: str = "blue") -> bargauge.Panel:
    # Without a display name, Grafana hides the name of a lone bar.
    name = re.sub(r"{{(\w+)}}", r"${__field.labels.\1}", legend)
    return (
        _described(bargauge.Panel(), about, 12, 10)
        .with_target(_query(expression, legend).instant())
        .reduce_options(_last_value())
        .orientation(styles.VizOrientation.HORIZONTAL)
        .display_name(name)
        .display_mode(styles.BarGaugeDisplayMode.BASIC)
        .name_placement(styles.BarGaugeNamePlacement.LEFT)
        .thresholds(_thresholds(color, {}))
        .min(0)
    )


def curves(about: About, by_legend: dict[str, str], width: int) -> timeseries.Panel:
    panel = _described(timeseries.Panel(), about, width, 10).legend(_legend()).tooltip(_tooltip())
    for number, (legend, expression) in enumerate(by_legend.items()):
        panel.with_target(_query(expression, legend, number).range())
    return panel.min(0).show_points(styles.VisibilityMode.NEVER)


def stacked_curves(
    about: About, by_legend: dict[str, str], colors: dict[str, str]
) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(styles.StackingMode.NORMAL)
    return _paint(curves(about, by_legend, 12).stacking(stacking).fill_opacity(70), colors)


def stacked_bars(
    about: About, expression: str, bar: str, part: str, colors: dict[str, str]
) -> barchart.Panel:
    """A bar for each value of the label `bar`, split by the label `part`."""
    fields = {"rowField": bar, "columnField": part, "valueField": "Value", "emptyValue": "null"}
    panel = (
        _described(barchart.Panel(), about, 12, 10)
        .with_target(_query(expression, "").instant().format(PromQueryFormat.TABLE))
        .with_transformation(models.DataTransformerConfig("groupingToMatrix", options=fields))
        .orientation(styles.VizOrientation.HORIZONTAL)
        .stacking(styles.StackingMode.NORMAL)
        .show_value(styles.VisibilityMode.NEVER)
        .legend(_legend())
        .tooltip(_tooltip())
    )
    return _paint(panel, colors)
