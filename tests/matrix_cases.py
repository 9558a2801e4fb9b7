"""The cases for linear algebra's primitives. Each takes a stack of 3×3 matrices with small elements."""

import numpy as np


def spread(x):
    """Eigenvalues and singular values lie well apart, and no pivot or sign is a close call."""
    return x + np.diag(np.float32([2, 4, 6]))


def reductions(m, x):
    """These have no derivative, so they get a matrix that a small step does not change."""
    whole = spread((x > 0).astype(x.dtype)).astype(x.dtype)
    form, vectors = m.lax.linalg.schur(whole + whole.mT)
    return x.sum() * (vectors @ form @ vectors.mT + m.lax.linalg.hessenberg(whole)[0]) / 100


MATRIX_CASES = {
    "cholesky": lambda m, x: m.scipy.linalg.cho_solve((m.lax.linalg.cholesky(spread(x)), True), x),
    "lu": lambda m, x: m.scipy.linalg.lu_solve(m.lax.linalg.lu(spread(x)[:, ::-1])[:2], x),
    "tridiagonal_solve": lambda m, x: m.lax.linalg.tridiagonal_solve(
        x[:, 0].at[:, 0].set(0), x[:, 1] + 2, x[:, 2].at[:, 2].set(0), x
    ),
    "qr": lambda m, x: m.lax.linalg.qr(spread(x)),
    "eigh": lambda m, x: [each**2 for each in m.lax.linalg.eigh(spread(x))],
    "svd": lambda m, x: [each**2 for each in m.lax.linalg.svd(spread(x))],
    "eig": lambda m, x: (m.numpy.linalg.eigvals(spread(x)).real ** 2).sum(-1),
    "schur_and_hessenberg": reductions,
}
