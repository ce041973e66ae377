"""The exact index, and the screens that must not change what it finds."""

import pytest
import torch
from torch.nn.functional import pad

from torchcal.gallery.exact import ExactIndex
from torchcal.tiles import int8_screen, smallest
from torchcal.tiles.half_screen import HalfScreen
from torchcal.tiles.int8_screen import Int8Screen

from ..helpers import blobs

SCREENS = {"cpu": Int8Screen, "cuda": HalfScreen}


def with_an_outlier(x):
    return torch.cat([1e4 * x[:1], x[1:]])


DISTORTIONS = {
    "plain": torch.clone,
    "ties": lambda x: (x / 2).round(),
    "copies": lambda x: x[torch.arange(len(x)) // 3],
    "outlier": with_an_outlier,
    "offset": lambda x: x + 30,
    "loud coordinate": lambda x: x * torch.tensor([40.0] + [1.0] * 31),
    "unequal lengths": lambda x: x * x[:, :1].exp(),
    "tiny": lambda x: 1e-9 * x,
    "zeros": lambda x: x * (torch.arange(len(x)) % 7 > 0)[:, None],
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(smallest, "_CPU_TILE", 50_000)
    monkeypatch.setattr(smallest, "_GPU_TILE", 50_000)
    monkeypatch.setattr(smallest, "_GPU_QUERIES", 40)
    monkeypatch.setattr(int8_screen, "_TILE_ROWS", 1024)
    monkeypatch.setattr(int8_screen, "_TILE_QUERIES", 48)


def searched(points, queries, by_product, k, kind):
    """The `k` nearest rows by exact keys, among those that the index proposes."""
    index = ExactIndex(points, by_product)
    screen = kind and kind(index.operand)
    index._screen_for = lambda *args: screen
    rows = index.search(queries, k).cpu()
    keys = exact_keys(points, queries, by_product).gather(1, rows)
    return keys.sort(stable=True).values[:, :k]


def exact_keys(points, queries, by_product):
    points, queries = points.cpu().double(), queries.cpu().double()
    return -queries @ points.T if by_product else (queries[:, None] - points).square().sum(2)


@pytest.mark.parametrize("k", [1, 9, 300])
def test_tiles_find_the_smallest_products(k, device):
    factors, operand = torch.randn(150, 5), torch.randn(1001, 5)
    keys, rows = smallest.smallest_products(factors.to(device), operand.to(device), k)
    torch.testing.assert_close(keys.cpu(), (factors @ operand.T).topk(k, largest=False).values)
    torch.testing.assert_close(keys.cpu(), (factors @ operand.T).gather(1, rows.cpu()))


@pytest.mark.parametrize("by_product", [False, True])
@pytest.mark.parametrize("noise", [0.7, 1e-3], ids=["loose", "tight"])
@pytest.mark.parametrize("name", DISTORTIONS)
def test_a_screen_changes_no_neighbour(name, noise, by_product, device):
    x = DISTORTIONS[name](blobs(3101, 40, dimension=32, noise=noise)[0]).to(device)
    points, queries = x[:3001], x[3001:]
    expected = exact_keys(points, queries, by_product).sort().values[:, :5]
    for kind in (None, SCREENS[device.type]):
        torch.testing.assert_close(
            searched(points, queries, by_product, 5, kind), expected, rtol=1e-9, atol=0
        )


@pytest.mark.parametrize("kind", SCREENS.values())
def test_a_screen_proves_ordinary_queries_and_owns_up_to_tight_classes(kind, device):
    if kind is Int8Screen and device.type != "cpu":
        pytest.skip("for the CPU")
    shares = []
    for n_classes, noise in ((400, 0.7), (4, 1e-3)):
        x = blobs(8100, n_classes, dimension=32, noise=noise)[0].to(device)
        operand, factors = ExactIndex(x[:8000], False).operand, pad(-2 * x[8000:], (0, 1), value=1.0)
        keys, _, is_proven = kind(operand).smallest(factors, 5)
        expected = smallest.smallest_products(factors, operand, 5)[0]
        torch.testing.assert_close(keys[is_proven], expected[is_proven], atol=1e-4, rtol=1e-5)
        shares.append(float(is_proven.double().mean()))
    assert shares[0] > 0.95 and shares[1] == 0


def test_int8_is_not_used_where_it_saturates(monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: (a.int() @ b.int()).clamp(-32768, 32767))
    assert not int8_screen.has_fast_int8.__wrapped__()
    monkeypatch.delattr(torch, "_int_mm")
    assert not int8_screen.has_fast_int8.__wrapped__()
