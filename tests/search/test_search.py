import copy
import math

import pytest
import torch
from sklearn.linear_model import LogisticRegression

from torchcal import CalibratedSearch, CalibratedSiamese, CalibrationWarning, metrics

from ..helpers import assert_same_state, blobs, episode, snapshot, tolerates_little_data

GALLERY, CALIBRATION, TEST = episode(60, n=1500, dimension=16, noise=0.9)


def calibrated(**options):
    return CalibratedSearch(**options).enroll(*GALLERY).calibrate(*CALIBRATION)


def brute_force(score, queries, gallery):
    queries, gallery = queries.double()[:, None], gallery.double()
    if score == "euclidean":
        return (queries - gallery).norm(dim=2)
    return (
        -(queries * gallery).sum(2)
        if score == "dot"
        else 1 - torch.cosine_similarity(queries, gallery, dim=2)
    )


@tolerates_little_data
@pytest.mark.parametrize("score", ["euclidean", "cosine", "dot"])
@pytest.mark.parametrize("distortion", ["none", "offset", "two far groups", "zero vector"])
def test_exact_search_equals_brute_force(score, distortion, device):
    def distort(x, labels):
        if distortion == "zero vector":
            return x * (torch.arange(len(x)) != 3)[:, None], labels
        return x + {"none": 0, "offset": 1000, "two far groups": 3000 * (labels[:, None] % 2)}[
            distortion
        ], labels

    gallery, calibration, (x, _) = (distort(*part) for part in episode(40, 10, dimension=256, noise=2))
    index, scores, _ = (
        CalibratedSearch(score=score).to(device).enroll(*gallery).calibrate(*calibration)(x, k=20)
    )
    exact = brute_force(score, x, gallery[0])
    torch.testing.assert_close(scores.cpu().double(), exact.sort().values[:, :20], rtol=1e-4, atol=1e-9)
    torch.testing.assert_close(scores.cpu().double(), exact.gather(1, index.cpu()), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("index", ["Flat", "PQ8x4"])
def test_learned_scores_are_the_pair_wrappers(index):
    def loud(x, labels):
        return x * torch.tensor([9.0] + [1.0] * 15) + torch.eye(16)[0] * 30 * torch.randn(len(x), 1), labels

    reference, gallery, calibration = loud(*TEST), loud(*GALLERY), loud(*CALIBRATION)
    pairs, search = CalibratedSiamese(score="learned"), CalibratedSearch(score="learned", index=index)
    for model in (pairs, search):
        model.fit(*reference).scorer.density_weight = 0.35
    pairs.calibrate(*calibration)
    x = calibration[0][:30]
    result = search.enroll(*gallery).calibrate(*calibration)(x, k=5)
    expected = pairs(x.repeat_interleave(300, 0), gallery[0].repeat(30, 1)).score.view(30, 300)
    torch.testing.assert_close(result.score, expected.gather(1, result.index))
    assert index != "Flat" or result.index.equal(expected.argsort(1)[:, :5])


@pytest.mark.parametrize("k", [1, 3, 10, 50, 300])
def test_probabilities_are_calibrated_at_every_k(k):
    gallery, calibration, (x, labels) = episode(60, n=5000, dimension=16, noise=0.9)
    search = CalibratedSearch().enroll(*gallery).calibrate(*calibration)
    index, _, probability = search(x, k=k)
    ece = metrics.expected_calibration_error(
        probability.flatten(), (gallery[1][index] == labels[:, None]).flatten()
    )
    assert ece < 0.025
    assert search.evaluate(x, labels, k=k)["ece"] == pytest.approx(ece, abs=1e-6)
    torch.testing.assert_close(probability[:, :1], search(x, k=1).probability)


@pytest.mark.parametrize(("labelled", "n", "gain"), [(True, 1500, 1.5), (True, 30, 1), (False, 1500, 1)])
def test_probabilities_beat_a_fit_on_the_distance(labelled, n, gain):
    def top_3(x, labels):
        distances, index = torch.cdist(x, GALLERY[0]).topk(3, largest=False)
        return distances.view(-1, 1), (GALLERY[1][index] == labels[:, None]).flatten()

    calibration, (distances, match) = (CALIBRATION[0][:n], CALIBRATION[1][:n]), top_3(*TEST)
    baseline = LogisticRegression().fit(*top_3(*calibration)).predict_proba(distances)[:, 1]
    probability = (
        CalibratedSearch().enroll(*GALLERY[: 1 + labelled]).calibrate(*calibration)(TEST[0]).probability
    )
    assert gain * metrics.brier_score(probability.flatten(), match) < metrics.brier_score(baseline, match)


def test_an_unlabelled_gallery_estimates_and_refuses_guarantees():
    corpus, labels = blobs(4000, 60, dimension=16, noise=0.9, seed=9)
    search = CalibratedSearch().enroll(corpus).calibrate(corpus[:1000], labels[:1000])
    index, _, probability = search(TEST[0])
    match = labels[index] == TEST[1][:, None]
    assert metrics.expected_calibration_error(probability.flatten(), match.flatten()) < 0.05
    assert search.labels is None and "estimates" in str(search.evaluate(*TEST))
    for call in (search.match_sets, search.enrolled_p_value, lambda x: search.threshold(miss_rate=0.1)):
        with pytest.raises(ValueError, match="gallery labels"):
            call(TEST[0])


@pytest.mark.parametrize("cover", ["any", "all"])
def test_match_sets_equal_their_definition(cover):
    def scores_of(x):
        scores = brute_force("euclidean", x, GALLERY[0])
        return scores - scores.amin(1, keepdim=True) * (cover == "any")

    true = scores_of(CALIBRATION[0])[GALLERY[1] == CALIBRATION[1][:, None]].view(-1, 5)
    true = true.amin(1) if cover == "any" else true.flatten()
    limit = true.sort().values[math.ceil(0.95 * 1501 * len(true) / 1500) - 1]
    for found, scores in zip(
        calibrated().match_sets(TEST[0][:200], cover, 0.05), scores_of(TEST[0][:200]), strict=True
    ):
        assert found.tolist() == scores.argsort()[: max(1, (scores <= limit).sum())].tolist()


@pytest.mark.parametrize("index", ["Flat", "IVF64,Flat", "HNSW8", "PQ4x4"])
@pytest.mark.parametrize("cover", ["any", "all"])
def test_both_covers_hold_through_any_index(index, cover):
    coverages = []
    for seed in range(4):
        gallery, calibration, test = episode(100, 8, n=1000, seed=seed, dimension=16, noise=0.8)
        search = CalibratedSearch(index=index, alpha=0.2).enroll(*gallery).calibrate(*calibration)
        hits = [
            (gallery[1][rows] == label).sum()
            for rows, label in zip(search.match_sets(test[0], cover), test[1], strict=True)
        ]
        coverages.append(sum(min(1, n) if cover == "any" else n / 8 for n in hits) / 1000)
        assert search.evaluate(*test, cover=cover)["coverage"] == pytest.approx(
            float(coverages[-1]), abs=1e-4
        )
    assert 0.78 < sum(coverages) / 4 < 0.9


def test_classes_larger_than_the_sample_of_matches_are_covered():
    gallery, calibration, test = episode(2, 700, n=400, noise=1.5)
    report = CalibratedSearch(alpha=0.2).enroll(*gallery).calibrate(*calibration).evaluate(*test, cover="all")
    assert report["coverage"] == pytest.approx(0.8, abs=0.04)


def test_a_lossy_index_says_so_and_never_returns_minus_one():
    search = calibrated(index="IVF150,Flat", search_parameters="nprobe=1", alpha=0.05)
    index, scores, probability = search(TEST[0], k=40)
    assert index.min() >= 0 and scores.isfinite().all() and probability.isfinite().all()
    with pytest.warns(CalibrationWarning, match="too lossy"):
        assert len(search.match_sets(TEST[0][:2])[0]) == 300


def test_strangers_and_enrolled_queries_meet_their_rates():
    rates = []
    for seed in range(8):
        (gallery, classes), calibration, (x, labels) = episode(50, n=1000, seed=seed, dimension=16)
        search = (
            CalibratedSearch().enroll(gallery[classes < 40], classes[classes < 40]).calibrate(*calibration)
        )
        nearest, stranger = search(x, k=1).score[:, 0], labels >= 40
        accepted = nearest[stranger] <= search.threshold(false_match_rate=0.1)
        missed = nearest[~stranger] > search.threshold(miss_rate=0.1)
        assert missed.equal(search.enrolled_p_value(x[~stranger]) <= 0.1)
        rates.append([accepted.double().mean(), missed.double().mean()])
    assert torch.tensor(rates).mean(0).tolist() == pytest.approx([0.1, 0.1], abs=0.02)
    with pytest.raises(ValueError, match=r"strangers.*at least 9 are"):
        calibrated().threshold(false_match_rate=0.1)


@pytest.mark.parametrize("index", ["Flat", "IVF8,Flat", "NSG32"])
def test_appending_recalibrates(index):
    search = CalibratedSearch(index=index).enroll(GALLERY[0][:200], GALLERY[1][:200]).calibrate(*CALIBRATION)
    search.enroll(GALLERY[0][200:], GALLERY[1][200:], append=True)
    expected = calibrated(index=index)
    assert search.labels == GALLERY[1].tolist()
    torch.testing.assert_close(search(TEST[0]), expected(TEST[0]), atol=1e-4, rtol=0)
    assert search.threshold(miss_rate=0.1) == expected.threshold(miss_rate=0.1)


def test_a_gallery_of_other_classes_drops_the_calibration():
    with pytest.warns(CalibrationWarning, match="call calibrate again"):
        search = calibrated().enroll(GALLERY[0], GALLERY[1] + 1000)
    with pytest.raises(RuntimeError, match="not calibrated"):
        search(TEST[0])


@pytest.mark.parametrize("score", ["euclidean", "dot"])
def test_queries_that_are_in_the_gallery_do_not_pass_as_perfect_matches(score):
    search = calibrated(score=score)
    expected = search.threshold(miss_rate=0.5)
    with pytest.raises(ValueError, match="in the gallery"):
        search.calibrate(*GALLERY)
    search.calibrate([CALIBRATION, GALLERY])
    assert search.threshold(miss_rate=0.5) == expected


@tolerates_little_data
@pytest.mark.parametrize("size", [1, 2, 13])
@pytest.mark.parametrize("labelled", [False, True])
def test_k_is_clipped_to_a_tiny_gallery(size, labelled):
    search = (
        CalibratedSearch().enroll(*(part[:size] for part in GALLERY[: 1 + labelled])).calibrate(*CALIBRATION)
    )
    index, _, probability = search(TEST[0][:5], k=10**9)
    assert index.sort().values.equal(torch.arange(size).expand(5, -1)) and probability.isfinite().all()


def test_a_broken_or_far_query_is_never_a_confident_match():
    search, x = calibrated(), torch.stack([TEST[0][0] * math.nan, TEST[0][0] * 1e4])
    index, _, probability = search(x)
    assert index.min() >= 0 and probability[0].isnan().all() and (probability[1] < 0.9).all()
    assert len(search.match_sets(x)[0]) == 300 and search.enrolled_p_value(x).tolist() == [1, 1 / 1501]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"index": "Nonsense"}, "factory string"),
        ({"index": "IVF4096,Flat"}, "too few"),
        ({"index": "PQ5"}, "dimension 16"),
        ({"index": "HNSW8", "search_parameters": "nprobe=3"}, "search_parameters"),
    ],
)
def test_a_bad_index_names_its_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        CalibratedSearch(**options).enroll(*GALLERY)


def test_a_failed_enroll_changes_nothing():
    search = calibrated(index="IVF64,Flat")
    before, expected = snapshot(search), search(TEST[0])
    x, labels = GALLERY
    for data, cause in [
        ((x[:0], labels[:0]), "no data"),
        ((x[:5], labels[:5]), "too few"),
        ((x[:, :4], labels), "dimension 16"),
        ((x, None, True), "mix labelled"),
        ((x, ["a"] * 300, True), "mix integers"),
    ]:
        with pytest.raises(ValueError, match=cause):
            search.enroll(*data)
        assert_same_state(search, before)
    torch.testing.assert_close(search(TEST[0]), expected)
    with pytest.raises(RuntimeError, match="call enroll"):
        CalibratedSearch().calibrate(*CALIBRATION)


@pytest.mark.parametrize("leak", ["twice", "with replacement", "rounded"])
def test_a_disguised_leak_is_refused(leak):
    x, labels = GALLERY
    rows = {"twice": torch.arange(600) % 300, "with replacement": torch.randint(300, (900,))}.get(
        leak, slice(None)
    )
    search = CalibratedSearch().enroll(x.bfloat16() if leak == "rounded" else x, labels)
    with pytest.raises(ValueError, match="in the gallery"):
        search.calibrate(x[rows], labels[rows])


def test_strangers_that_collide_with_gallery_items_still_count():
    accepted = []
    for _ in range(10):
        x, labels = torch.randint(2, (2800, 12)), torch.arange(2800)
        search = (
            CalibratedSearch().enroll(x[:400], labels[:400] % 20).calibrate(x[400:800], labels[:400] % 40)
        )
        accepted.append(search(x[800:], k=1).score <= search.threshold(false_match_rate=0.05))
    assert torch.cat(accepted).double().mean() <= 0.05


def test_search_parameters_survive_saving_and_copying():
    options = {"index": "IVF8,Flat", "search_parameters": "max_codes=20"}
    search, loaded = calibrated(**options), CalibratedSearch(**options)
    loaded.load_state_dict(search.state_dict())
    assert not search(TEST[0]).index.equal(calibrated()(TEST[0]).index)
    for other in (loaded, copy.deepcopy(search)):
        assert other(TEST[0]).index.equal(search(TEST[0]).index)
