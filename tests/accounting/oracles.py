"""The formulas at 60 digits, written without the library's rearrangements."""

import mpmath

mp = mpmath.mp.clone()
mp.dps = 60


def exact_delta(mu, epsilon):
    mu, epsilon = mp.mpf(mu), mp.mpf(epsilon)
    return mp.ncdf(mu / 2 - epsilon / mu) - mp.exp(epsilon) * mp.ncdf(-mu / 2 - epsilon / mu)


def exact_mu(model_clip, grad_clip, lr, weight_decay, noise_scale, steps):
    c = abs(1 - mp.mpf(lr) * mp.mpf(weight_decay))
    first, second = (steps, steps) if c == 1 else ((1 - c**steps) / (1 - c), (1 - c ** (2 * steps)) / (1 - c**2))
    return (2 * c**steps * model_clip + 2 * mp.mpf(lr) * grad_clip * first) / (noise_scale * mp.sqrt(second))
