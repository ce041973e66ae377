"""Search: which gallery items match?"""

from .identification import Identification
from .search import CalibratedSearch, SearchResult

__all__ = ["CalibratedSearch", "Identification", "SearchResult"]
