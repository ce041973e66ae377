"""From version 1 to version 2, for the pair wrapper."""

from ..format import Records


def migrate_pairs(records: Records) -> None:
    wrapper = records[""]
    if wrapper.type != "CalibratedSiamese":
        return
    wrapper.settings["objective"] = records["scaling."].settings["objective"]
