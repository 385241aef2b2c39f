"""For each EEG trial, find the most alike trials of other subjects, and let them vote.

Then compare that with two baselines across subjects, with and without recentring.

Give a .npz file with `covs`, `label` and `subject`. Without one, the trials are simulated.
"""

import sys
import tempfile

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.pipeline import make_pipeline

from manifold_milvus import SPD, ManifoldClient, descriptors, recentre
from manifold_milvus.sklearn import (
    ManifoldKNeighborsClassifier,
    ManifoldNearestMean,
    ManifoldTangentSpace,
)


def simulated_trials():
    """Each class drives one source; each subject mixes the sources a little differently."""
    rng = np.random.default_rng(0)
    subject, label = np.divmod(np.arange(6 * 30), 30)
    label %= 3
    sources = rng.normal(size=(len(label), 8, 256)) * (1 + 0.6 * np.eye(8)[label, :, None])
    mixing = np.eye(8) + 0.1 * rng.normal(size=(6, 8, 8))
    volts = 1e-5 * mixing[subject] @ sources
    volts -= volts.mean(axis=1, keepdims=True)  # an average reference makes every matrix singular
    return {"covs": descriptors.signal_covariances(volts), "label": label, "subject": subject}


def compare(covs, label, subject):
    models = {
        "nearest neighbours": ManifoldKNeighborsClassifier(),
        "nearest mean": ManifoldNearestMean(),
        "tangent space": make_pipeline(ManifoldTangentSpace(), LogisticRegression(max_iter=1000)),
    }
    recentred = recentre(SPD(n=covs.shape[1]), covs, groups=subject)
    for name, model in models.items():
        plain, moved = (
            cross_val_score(model, points, label, groups=subject, cv=LeaveOneGroupOut()).mean()
            for points in (covs, recentred)
        )
        print(f"{name:>18}: {plain:.0%}, and after recentring {moved:.0%}")


def main():
    trials = np.load(sys.argv[1]) if len(sys.argv) > 1 else simulated_trials()
    covs, label, subject = trials["covs"], trials["label"], trials["subject"]
    ids = range(len(covs))
    with tempfile.TemporaryDirectory() as folder, ManifoldClient(f"{folder}/eeg.db") as client:
        client.create_collection("trials", SPD(n=covs.shape[1]), sample=covs)
        client.insert("trials", covs, ids, {"label": label, "subject": subject})
        results = client.search(
            "trials",
            ids=ids,
            limit=5,
            filter="subject != {own}",
            filter_params=[{"own": own} for own in subject],
            output_fields=["label", "subject"],
        )
    print(results)
    votes = list(results.vote("label", groups=ids).values())
    print(
        f"Other subjects vote for the right class in {np.mean(votes == label):.0%} of the trials."
    )
    compare(covs, label, subject)


if __name__ == "__main__":
    main()
