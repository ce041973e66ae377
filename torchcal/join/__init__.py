"""Find duplicates and match two tables, at a guaranteed precision."""

from .join import CalibratedJoin, JoinResult, Judgements

__all__ = ["CalibratedJoin", "JoinResult", "Judgements"]
