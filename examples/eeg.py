"""EEG across subjects

Covariances differ more between subjects than between classes, so a model that is trained on others
does badly on a new subject. `recentre` moves each subject's mean to the identity, and the classes
then line up. Each figure below holds out one subject at a time.

The trials are simulated, with an average reference. To use yours, pass an `.npz` file with `covs`,
`label` and `subject`.
"""

import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.pipeline import make_pipeline

from manifold_milvus import SPD, ManifoldClient, descriptors, plot, recentre
from manifold_milvus.sklearn import ManifoldNearestMean, ManifoldTangentSpace


def simulated_trials():
    """Each class drives one source, and each subject mixes the sources differently."""
    rng = np.random.default_rng(0)
    subject, label = np.divmod(np.arange(6 * 45), 45)
    label %= 3
    sources = rng.normal(size=(len(label), 8, 256)) * (1 + 0.3 * np.eye(8)[label, :, None])
    mixing = np.eye(8) + 0.14 * rng.normal(size=(6, 8, 8))
    volts = 1e-5 * mixing[subject] @ sources
    volts -= volts.mean(axis=1, keepdims=True)
    return {"covs": descriptors.signal_covariances(volts), "label": label, "subject": subject}


def vote_of_other_subjects(manifold, covs, label, subject):
    ids = range(len(covs))
    with tempfile.TemporaryDirectory() as folder, ManifoldClient(f"{folder}/eeg.db") as client:
        client.create_collection("trials", manifold, sample=covs)
        client.insert("trials", covs, ids, {"label": label, "subject": subject})
        results = client.search(
            "trials",
            ids=ids,
            limit=5,
            filter="subject != {own}",
            filter_params=[{"own": own} for own in subject],
            output_fields=["label"],
        )
    return np.mean(list(results.vote("label", groups=ids).values()) == label)


def main():
    trials = np.load(sys.argv[1]) if len(sys.argv) > 1 else simulated_trials()
    covs, label, subject = trials["covs"], trials["label"], trials["subject"]
    manifold = SPD(n=covs.shape[1])
    forms = {"As recorded": covs, "Recentred": recentre(manifold, covs, groups=subject)}
    models = {
        "nearest mean": ManifoldNearestMean(),
        "tangent space": make_pipeline(ManifoldTangentSpace(), LogisticRegression(max_iter=1000)),
    }

    figure, axes = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
    for ax, (form, points) in zip(axes, forms.items(), strict=True):
        print(f"{form}, the accuracy is")
        votes = vote_of_other_subjects(manifold, points, label, subject)
        print(f"  {votes:4.0%} by a vote of 5 neighbours in Milvus")
        for name, model in models.items():
            scores = cross_val_score(model, points, label, groups=subject, cv=LeaveOneGroupOut())
            print(f"  {scores.mean():4.0%} by {name}")
        plot.tangent_pca(manifold, points, labels=[f"class {one}" for one in label], ax=ax)
        ax.set_title(form)
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/eeg.png")


if __name__ == "__main__":
    main()
