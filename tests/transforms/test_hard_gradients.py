"""Gradients that break block-scaled states, against Optax in float32."""

import jax
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from benchmarks.replay import relative_error, replay, size

pytestmark = pytest.mark.long_running
SHAPE = (32, 128)
SIZES = {8: (0.95, 1.05), 4: (0.8, 1.25)}
# The most error in any block. Updates that are zero have an error of 1, and those of a frozen state 0.9 or more.
ERRORS = {16: 0.01, 8: 0.25, "fp8": 0.25, 4: 0.7, "4 + 2": 0.7}
NAMED = {"4 + 2": {"mu": 4, "nu": 2}}
widths = pytest.mark.parametrize("bits", SIZES)


def noise(steps, shape=SHAPE, seed=0):
    return np.random.default_rng(seed).standard_normal((steps, *shape), np.float32)


def in_blocks(updates):
    """The updates with the shape (steps, blocks, 128), padded with zeros."""
    flat = updates.reshape(len(updates), -1)
    return np.pad(flat, [(0, 0), (0, -flat.shape[1] % 128)]).reshape(len(updates), -1, 128)


def by_block(measure, ours, exact):
    """`measure` of each block that moves at all. Over a whole array, one wrong block would go unseen."""
    return np.array([measure(x, y) for x, y in zip(ours.swapaxes(0, 1), exact.swapaxes(0, 1)) if y.any()])


def slope(ours, exact):
    """How far `ours` goes along `exact`, as a share of it."""
    return np.sum(ours * exact, dtype=np.float64) / np.sum(exact * exact, dtype=np.float64)


def adams(gradients, bits, **options):
    """Our updates and Optax's, having checked that ours follow them in every block and make no wild step."""
    both = lowbit.scale_by_adam(bits=NAMED.get(bits, bits), **options), optax.scale_by_adam(**options)
    ours, exact = (in_blocks(replay(tx, gradients)) for tx in both)
    finite = [np.where(np.isfinite(exact), updates, 0) for updates in (ours, exact)]
    assert np.abs(finite[0]).max() <= 3 * np.abs(finite[1]).max()
    assert 0 < by_block(relative_error, *finite).max() < ERRORS[bits]
    return ours, exact


def assert_size(gradients, bits, where, **options):
    ours, exact = adams(gradients, bits, **options)
    low, high = SIZES[bits]
    assert low <= size(ours[where], exact[where]) <= high
    sizes = by_block(size, ours[where], exact[where])
    assert low**2 <= sizes.min() and sizes.max() <= high**2  # One block is a small sample.


@widths
@pytest.mark.parametrize("factor", [1e3, 1e6])
def test_neighbours_of_a_lasting_outlier(bits, factor):
    gradients = noise(3000)
    gradients[..., 0] *= factor
    assert_size(gradients, bits, np.s_[..., 1:])


@widths
def test_neighbours_of_one_spike(bits):
    gradients = noise(2000)
    gradients[300, :, 0] = 1e6
    assert_size(gradients, bits, np.s_[301:, :, 1:])


@widths
def test_second_moments_follow_a_drop(bits):
    gradients = noise(6000)
    gradients[1000:, :, 1:] /= 100
    assert_size(gradients, bits, np.s_[-100:, :, 1:])


@widths
@pytest.mark.parametrize("rare", [np.s_[:, ::2], np.s_[:, :, ::2]], ids=["rows", "within_blocks"])
def test_rarely_touched_weights_beside_busy_ones(bits, rare):
    gradients = noise(2000)
    gradients[rare] *= (np.arange(2000) % 200 == 0)[:, None, None]
    assert_size(gradients, bits, rare)


@widths
@pytest.mark.parametrize(("scale", "eps"), [(1e-15, 1e-8), (1e-15, 1e-18), (1e-7, 1e-8), (1e15, 1e-8)])
def test_any_magnitude(bits, scale, eps):
    assert_size(noise(500) * np.float32(scale), bits, ..., eps=eps)


@widths
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, 1e30])
def test_one_bad_gradient_spares_its_neighbours(bits, bad):
    """The element's moments restart from zero, so it disturbs its block no more than a weight's first use does."""
    gradients = noise(200)
    late = gradients.copy()
    late[:101, :, 0] = 0
    gradients[100, :, 0] = bad
    clean, _ = adams(late, bits)
    ours, exact = adams(gradients, bits)
    np.testing.assert_array_equal(np.isfinite(ours[100]), np.isfinite(exact[100]))
    after = np.s_[100:, :, 1:]
    assert relative_error(ours[after], exact[after]) < 1.1 * relative_error(clean[after], exact[after])


@pytest.mark.parametrize("bits", [8, 4, "4 + 2", 16, "fp8"])
def test_an_untouched_weight_stays_put(bits):
    gradients = noise(300)
    gradients[..., ::5] = gradients[:, 0] = 0
    ours, _ = adams(gradients, bits)
    assert not ours[gradients == 0].any()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("neighbours", ["noisy", "steady"])
@pytest.mark.parametrize(("rule", "args"), [("scale_by_adam", ()), ("trace", (0.9,))])
def test_an_idle_weight_comes_to_rest(rule, args, neighbours, bits):
    """Steady neighbours hold the grid still, so that only dither can move a small code."""
    gradients = noise(400)
    if neighbours == "steady":
        gradients[..., 1::2] = 1
    gradients[100:, :, ::2] = gradients[100:, 0] = 0
    ours = replay(getattr(lowbit, rule)(*args, bits=bits), gradients)
    assert np.abs(ours[-1][gradients[-1] == 0]).max() < 1e-6
    assert by_block(relative_error, ours, replay(getattr(optax, rule)(*args), gradients)).max() < ERRORS[bits]


@pytest.mark.parametrize("bits", [4, "4 + 2"])
def test_dead_units_do_not_coarsen_live_ones(bits):
    gradients = noise(1000)
    live = np.s_[500:, :, 8:]
    healthy = relative_error(*(updates[live] for updates in adams(gradients, bits, b2=0.95)))
    gradients[50:, :, :8] = 0
    assert relative_error(*(updates[live] for updates in adams(gradients, bits, b2=0.95))) < 1.1 * healthy


@widths
@pytest.mark.parametrize("shape", [(4097,), (50257, 3)])
def test_odd_sizes_are_quantized(bits, shape):
    gradients = noise(20, shape)
    assert_size(gradients, bits, ...)
    state = lowbit.scale_by_adam(bits=bits).init(gradients[0])
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) < 1.5 * gradients[0].size * 2 * bits / 8


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.15), (4, 0.5)])
def test_a_slow_first_moment(bits, limit):
    gradients = noise(8000) + 0.1 * noise(1, seed=1)
    assert relative_error(*adams(gradients, bits, b1=0.999)) < limit


@pytest.mark.parametrize("bits", [8, 4, 2, 16, "fp8", "bfloat16"])
def test_ademamix_accumulates_a_weak_signal(bits):
    gradients = noise(10_000) + 0.1 * noise(1, seed=1)

    def final_state(tx):
        return jax.lax.scan(lambda state, g: (tx.update(g, state)[1], None), tx.init(gradients[0]), gradients)[0]

    ours = np.ravel(lowbit.dequantize(final_state(lowbit.scale_by_ademamix(b3=0.9999, bits=bits))).m2)
    exact = np.ravel(final_state(optax.contrib.scale_by_ademamix(b3=0.9999)).m2)
    assert ours @ exact >= 0.97 * np.linalg.norm(ours) * np.linalg.norm(exact)
    assert 0.95 <= size(ours, exact) <= 1.05
    assert by_block(relative_error, in_blocks(ours[None]), in_blocks(exact[None])).max() < 0.35


@pytest.mark.parametrize("factor", [1e3, 1e6])
def test_lion_keeps_its_signs_beside_an_outlier(factor):
    gradients = noise(1000)
    gradients[..., 0] *= factor
    ours, exact = (replay(tx, gradients) for tx in (lowbit.scale_by_lion(), optax.scale_by_lion()))
    agreement = np.mean(ours == exact, axis=(0, 2))
    assert 0.9 < agreement.min() < 1


@pytest.mark.parametrize(("every", "factor"), [(4, 1e-2), (4, 1e-3), (16, 1e-3)])
def test_lion_moves_quiet_columns_as_far(every, factor):
    gradients = noise(1000) + 0.1 * noise(1, seed=1)
    gradients[..., ::every] *= factor
    ours, exact = (replay(tx, gradients) for tx in (lowbit.scale_by_lion(), optax.scale_by_lion()))
    assert 0.93 < slope(ours[..., ::every].sum(0), exact[..., ::every].sum(0)) < 1.05
    assert np.mean(ours == exact, axis=(0, 2)).min() > 0.95


@pytest.mark.parametrize(("bits", "factor", "limit"), [(8, 1e3, 0.1), (8, 1e6, 0.15), (4, 1, 0.3), (4, 1e3, 1.0)])
def test_momentum_beside_an_outlier(bits, factor, limit):
    gradients = noise(500)
    gradients[..., 0] *= factor
    ours, exact = (replay(tx, gradients)[..., 1:] for tx in (lowbit.trace(0.9, bits=bits), optax.trace(0.9)))
    assert 0 < relative_error(ours, exact) < limit
    assert np.abs(by_block(slope, ours, exact) - 1).max() < 0.2  # A frozen state's slope is 0.19.
