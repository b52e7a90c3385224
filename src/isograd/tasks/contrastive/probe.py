"""A linear probe: logistic regression on frozen embeddings."""

import warnings
from collections.abc import Sequence

from torch import Tensor

from isograd.errors import ConfigError


def probe_accuracy(
    train: Tensor, train_labels: Sequence[str | None], test: Tensor, labels: Sequence[str | None]
) -> float:
    """Samples with no label are left out. A label that training lacks counts as an error."""
    from sklearn.exceptions import ConvergenceWarning  # a second's import, which most runs need not pay
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    fitted, asked = ([row for row, label in enumerate(side) if label is not None] for side in (train_labels, labels))
    if len({train_labels[row] for row in fitted}) < 2:
        raise ConfigError("eval.linear_probe", "The samples of eval.linear_probe hold fewer than two classes.")
    if not (train.isfinite().all() and test.isfinite().all()):
        return 0.0
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        probe.fit(train[fitted].double().cpu().numpy(), [train_labels[row] for row in fitted])
    return float(probe.score(test[asked].double().cpu().numpy(), [labels[row] for row in asked]))
