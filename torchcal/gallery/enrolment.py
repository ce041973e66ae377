"""Keep a gallery, its calibration queries and the fitted score in step with each other and the encoder."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._core.types import Label, ProcessGroup
from ..data.batches import Data
from ..data.copies import find_originals
from ..data.embedder import Embedder
from ..data.labels import NO_CLASS, as_labels, find_labels, number_labels
from ..data.samples import Items, join, labels_of
from ..scores.fitting import Fitting
from ..state.layer import Layer
from .gallery import Gallery
from .inputs import EnrolledInputs


class Queries(NamedTuple):
    """The calibration queries, as a wrapper calibrates on them."""

    features: Tensor
    items: Items
    codes: Tensor  # among the gallery's classes; −1 for a stranger
    counted: Tensor  # the rows of the cautious reading: distinct items that are not enrolled and no fit saw


class Enrolment(Layer, saved_as="Enrolment"):
    """It keeps the calibration queries, so that a wrapper can calibrate again when the gallery changes."""

    embedder: Embedder
    fitting: Fitting
    gallery: Gallery
    queries: Tensor
    query_labels: list[Label | None]
    counted: Tensor  # empty where all queries count

    def __init__(self, embedder: Embedder, fitting: Fitting, gallery: Gallery) -> None:
        super().__init__()
        self._refer_to(embedder=embedder, fitting=fitting, gallery=gallery)
        self._inputs: list[EnrolledInputs] = []
        self._declare("queries", "counted", query_labels=[])

    def enroll(self, items: Items, inputs: EnrolledInputs, append: bool, encoder_changed: bool) -> None:
        append = append and len(self.gallery) > 0
        if not append:
            self.gallery.clear()
        if encoder_changed:
            self.catch_up()
        if append or self.fitting.fitted or len(self.queries):
            self.embedder.check_dimension(items.embeddings)
        self.embedder.dimension = items.embeddings.shape[1]
        (self.gallery.append if append else self.gallery.assign)(items)
        inputs = inputs if self.embedder.encoder is not None else EnrolledInputs()
        self._inputs = [*self._inputs, inputs] if append else [inputs]

    def fit(self, reference: Items, group: ProcessGroup | None, encoder_changed: bool) -> None:
        """Fit the score and the clusters. The calibration queries go, since the fit may have seen them."""
        self.fitting.fitted = False
        if encoder_changed:
            self.catch_up()
        self.fitting.fit(reference, group)
        self._forget_queries()
        if len(self.gallery):
            self.embedder.check_dimension(reference.embeddings)
            self.gallery.assign(self.gallery.items())
        self.embedder.dimension = reference.embeddings.shape[1]

    def keep_queries(self, queries: Items, group: ProcessGroup | None, encoder_changed: bool) -> None:
        """Take new calibration queries. Without a fit, a share of them makes one."""
        if encoder_changed:
            self.catch_up()
        labels_of(queries)
        self.embedder.check_dimension(queries.embeddings)
        queries, _, counted = self.fitting.unseen(queries, group)
        if self.fitting.scorer.needs_fit and not self.fitting.fitted:
            self.gallery.assign(self.gallery.items())
        self._store(queries=queries.embeddings, query_labels=labels_of(queries).tolist(), counted=counted)

    def calibration_queries(self) -> Queries:
        items = Items(self.queries, as_labels(self.query_labels))
        features, codes = self.fitting.scorer.features(self.queries), self.codes_of(items)
        counted = self.counted if len(self.counted) else torch.ones_like(codes, dtype=torch.bool)
        if self.gallery.classes is None:
            return Queries(features, items, codes, counted)
        is_enrolled = codes != NO_CLASS
        if not is_enrolled.any():
            raise ValueError("no calibration query's class is enrolled: check that the labels agree")
        if self.fitting.cautious:
            counted = counted & ~self._copies_of_enrolled(features, codes)
        if not (counted & is_enrolled).any():
            raise ValueError(
                "all calibration queries of enrolled classes are in the gallery themselves, and would pass "
                'as perfect matches: calibrate on other items, or pass copies="real" if they recur in use'
            )
        return Queries(features, items, codes, counted)

    def codes_of(self, items: Items) -> Tensor:
        """Each item's position among the enrolled classes, or −1."""
        return find_labels(labels_of(items), self.gallery.classes or [], self._device)

    def catch_up(self) -> None:
        """Drop, or embed again, whatever came from an encoder that has since been trained."""
        self.fitting.forget()
        self._forget_queries()
        if len(self.gallery):
            self.require_inputs()
            batches = [self.embedder.read_items(cast(Data, kept.data), kept.group) for kept in self._inputs]
            items = join(batches)
            classes = None if items.labels is None else number_labels(items.labels, self._device)[0]
            if classes != self.gallery.classes:
                raise RuntimeError(
                    "the enrolled inputs are not those of the loaded gallery: call enroll again"
                )
            self.gallery.assign(items)

    def require_inputs(self) -> None:
        if len(self.gallery) and not (self._inputs and all(inputs.at_hand for inputs in self._inputs)):
            raise RuntimeError(
                "the gallery must be embedded again when the encoder's weights change, but its inputs came "
                "from a generator or a saved state, or were overwritten: call enroll again"
            )

    def require_gallery(self) -> None:
        if not len(self.gallery):
            raise RuntimeError("nothing is enrolled, the gallery is empty: call enroll first")

    def _forget_queries(self) -> None:
        self._clear("queries", "counted", query_labels=[])

    def _copies_of_enrolled(self, features: Tensor, codes: Tensor) -> Tensor:
        """`[B]`: which of the labelled queries are gallery items over again."""
        (rows,) = torch.isin(self.gallery.codes, codes).nonzero(as_tuple=True)
        together = torch.cat([self.gallery.features[rows], features])
        originals = find_originals(together, torch.cat([self.gallery.codes[rows], codes]))
        return originals[len(rows) :] < len(rows)
