"""A support vector machine with a Gaussian kernel on a fixed number of centres (Nyström)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opticdisc.workers.methods.classical.imaging import Floats

_CENTRES = 200
# The kernel's gamma times the summed variance of the features.
_GAMMA = 0.3
_PENALTY = 10.0


@dataclass(frozen=True, kw_only=True)
class Svm:
    # Features and centres are compared after this shift and scale, which holds gamma.
    means: Floats
    scales: Floats
    centres: Floats
    weights: Floats
    bias: Floats

    def compute_decisions(self, features: Floats) -> Floats:
        """Return each row's decision value: about 1 for the class, about -1 for the rest."""
        scaled = (features - self.means) * self.scales
        exponents = scaled @ (2 * self.centres.T)
        exponents -= np.vecdot(scaled, scaled)[:, None]
        exponents -= np.vecdot(self.centres, self.centres)
        return np.exp(exponents, out=exponents) @ self.weights + self.bias


def fit_svm(features: Floats, in_class: NDArray[Any]) -> Svm:
    # Imported here: scikit-learn takes 1.3 s to import, and only training needs it.
    from sklearn.kernel_approximation import Nystroem
    from sklearn.svm import LinearSVC

    means = features.mean(axis=0, dtype=float)
    scales = np.sqrt(_GAMMA / len(means)) / (features.std(axis=0, dtype=float) + 1e-3)
    kernel = Nystroem(gamma=1, n_components=_CENTRES, random_state=0)
    mapped = kernel.fit_transform((features - means) * scales)
    classifier = LinearSVC(C=_PENALTY, dual=False, tol=1e-3).fit(mapped, in_class)
    return Svm(
        means=means.astype(np.float32),
        scales=scales.astype(np.float32),
        centres=kernel.components_.astype(np.float32),
        weights=(classifier.coef_[0] @ kernel.normalization_).astype(np.float32),
        bias=classifier.intercept_.astype(np.float32),
    )
