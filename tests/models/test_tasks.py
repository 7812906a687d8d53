import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

from rsfast.models.tasks import SingleLabel


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=40))
def test_scores_are_scikit_learns(pairs):
    labels, predicted = np.array(pairs).T
    result = SingleLabel(tuple("abcde")).evaluate(torch.eye(5)[predicted], labels)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, predicted, average="macro")
    kappa = np.nan_to_num(metrics.cohen_kappa_score(labels, predicted))
    oa = metrics.accuracy_score(labels, predicted)
    exact = binomtest(int((labels == predicted).sum()), len(pairs)).proportion_ci(method="wilson")
    assert result["test"].pop("interval") == pytest.approx(exact, abs=1e-9)
    assert result["test"] == pytest.approx(
        {"oa": oa, "kappa": kappa, "precision": precision, "recall": recall, "f1": f1, "samples": len(pairs)}
    )
    assert result["confusion"] == metrics.confusion_matrix(labels, predicted, labels=range(5)).tolist()
    per_class = metrics.precision_recall_fscore_support(labels, predicted, labels=range(5))
    np.testing.assert_allclose(
        [list(each.values()) for each in result["per_class"].values()], np.transpose(per_class)
    )
