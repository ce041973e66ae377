"""From version 1 to version 2, for the pair wrapper."""

from ..format import Record, Records


def migrate_pairs(records: Records) -> None:
    wrapper = records[""]
    if wrapper.type != "CalibratedSiamese":
        return
    wrapper.settings["objective"] = records["scaling."].settings["objective"]
    wrapper.implied["curve"] = "line"  # a curve with no knots, which is also what any other module loads
    records["odds."] = Record("Odds", values={"share": wrapper.values.pop("share")})
