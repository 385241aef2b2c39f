"""The real data sets, read from the folder that MANIFOLD_MILVUS_DATA names."""

import gzip
import os
from functools import cache
from pathlib import Path

import numpy as np

from manifold_milvus import descriptors

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def folder():
    if "MANIFOLD_MILVUS_DATA" not in os.environ:
        raise SystemExit("Set MANIFOLD_MILVUS_DATA to the data folder; see docs/data-sets.md.")
    return Path(os.environ["MANIFOLD_MILVUS_DATA"])


@cache
def brodatz():
    """22,200 training and 22,200 test covariances; 100 consecutive rows are one image."""
    return dict(np.load(folder() / "brodatz_covariances.npz"))


def brodatz_images():
    from PIL import Image

    paths = sorted((folder() / "brodatz").glob("D*.gif"), key=lambda path: int(path.stem[1:]))
    return [np.asarray(Image.open(path).convert("L"), float) for path in paths]


def brodatz_windows(images, quadrants, per_quadrant, seed=0):
    """Covariances of random windows in some quadrants of each texture, with texture numbers."""
    covariances = []
    for number, image in enumerate(images):
        for row, column in quadrants:
            quadrant = image[320 * row : 320 * (row + 1), 320 * column : 320 * (column + 1)]
            windows = descriptors.random_windows(
                quadrant.shape, per_quadrant, seed=[seed, number, row, column]
            )
            features = descriptors.texture_features(quadrant)
            covariances.append(descriptors.region_covariances(features, windows, ridge=1e-3))
    labels = np.repeat(np.arange(len(images)), len(quadrants) * per_quadrant)
    return np.concatenate(covariances), labels


@cache
def fgnet():
    """Affine shapes of 1,002 faces, and their subjects."""
    paths = sorted((folder() / "fgnet").glob("*.pts"))
    landmarks = [np.loadtxt(path, skiprows=3, max_rows=68) for path in paths]
    return descriptors.affine_shape(landmarks), np.array([int(path.name[:3]) for path in paths])


@cache
def ssvep():
    return dict(np.load(folder() / "ssvep_covariances.npz"))


def ssvep_bands():
    """The three frequency bands, which are the diagonal blocks: (1056, 3, 8, 8)."""
    covariances = ssvep()["covs"].astype(float)
    return np.stack([covariances[:, n : n + 8, n : n + 8] for n in (0, 8, 16)], axis=1)


def wordnet():
    return np.load(folder() / "wordnet_nouns_poincare.npz")["points"].astype(float)


def banking77():
    """Database, labels, queries, labels."""
    data = np.load(folder() / "banking77_minilm.npz")
    return (
        data["train"].astype(float),
        data["train_label"],
        data["test"].astype(float),
        data["test_label"],
    )


def questions(name):
    """Documents, up to 400 questions, each one's relevant rows, and its best by a hybrid search."""
    data = np.load(folder() / (f"{name}.npz" if name.endswith("_e5") else f"{name}_minilm.npz"))
    pairs, asked = data["relevant"], data["questions"][:400].astype(float)
    relevant = [pairs[pairs[:, 0] == question, 1] for question in range(len(asked))]
    documents = data["documents"] if "documents" in data else data["chunks"]
    return documents.astype(float), asked, relevant, data["hybrid"][:400]


def cranfield_chunks():
    return np.load(folder() / "cranfield_chunks_minilm.npz")


def holidays():
    """Database, labels, queries, labels."""
    data = np.load(folder() / "holidays_cnn.npz")
    return data["train"], data["train_label"], data["test"], data["test_label"]


def kitti():
    return np.load(folder() / "kitti_poses.npy")


def mpeg7():
    """1,400 outlines, and their 70 classes."""
    data = np.load(folder() / "mpeg7_outlines.npz")
    return data["outlines"] / 4, np.unique(data["label"], return_inverse=True)[1]


def clustered(manifold, count, spread):
    """Synthetic: fifty clusters in a tangent space whose variances fall as 1/i."""
    random, scales = np.random.default_rng(0), np.arange(1, manifold.dim + 1) ** -0.5
    centres = random.normal(size=(50, manifold.dim))[random.integers(50, size=count)]
    tangents = (centres + 0.5 * random.normal(size=centres.shape)) * scales
    return manifold.exp(manifold.origin(), spread * tangents / np.linalg.norm(scales))


def fmri():
    """240 correlation matrices of 116 regions, all numerically singular."""
    with np.load(folder() / "fmri_timeseries.npz") as series:
        return np.array([np.corrcoef(series[subject]) for subject in series.files])


@cache
def eth80(side=32):
    """25 subspaces of 15 views for each of 80 objects."""
    images = np.load(folder() / "eth80.npz")["images"].astype(float)
    images = images.reshape(80, 41, side, 32 // side, side, 32 // side).mean(axis=(3, 5))
    random = np.random.default_rng(0)
    sets = [views[random.choice(41, 15, replace=False)] for views in images for _ in range(25)]
    return descriptors.image_set_subspace(sets, k=5)


def hyperbolic(name):
    return np.load(folder() / "hyperbolic" / f"{name}_poincare.npy")


def trilobites():
    """The 285 specimens that have all 16 landmarks."""
    lines = (folder() / "landmarks/data_landmark_trilobite_cephala.tps").read_text().splitlines()
    starts = [number + 1 for number, line in enumerate(lines) if line.startswith("LM=")]
    landmarks = np.array([np.loadtxt(lines[start : start + 16]) for start in starts])
    return landmarks[np.isfinite(landmarks).all(axis=(1, 2))]


def mosquito_outlines():
    table = np.loadtxt(
        folder() / "landmarks/data_outline_mosquito_wings.csv", delimiter=",", skiprows=1
    )
    return table[:, 2:].reshape(len(np.unique(table[:, 0])), -1, 2)


def basic_motions():
    """80 recordings of 6 channels and 100 samples."""
    paths = sorted((folder() / "timeseries").glob("BasicMotions_*.ts"))
    lines = [line for path in paths for line in path.read_text().split("@data")[1].split()]
    return np.array([[part.split(",") for part in line.split(":")[:-1]] for line in lines], float)


def coil20():
    """Database, labels, queries, labels. A tenth of each class is held out."""
    data = np.load(folder() / "coil20.npz")
    labels, random = data["label"].ravel(), np.random.default_rng(0)
    held = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        held[random.choice(members, len(members) // 10, replace=False)] = True
    database, queries = _pixel_embeddings(data["images"][~held], data["images"][held])
    return database, labels[~held], queries, labels[held]


def fashion(count, n_queries=300):
    """Database, labels, queries, labels: the first training and the first test images."""
    database, queries = _pixel_embeddings(
        fashion_images("train")[:count], fashion_images("t10k")[:n_queries]
    )
    return database, fashion_labels("train")[:count], queries, fashion_labels("t10k")[:n_queries]


def fashion_images(part):
    return _idx(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784)


def fashion_labels(part):
    return _idx(f"{part}-labels-idx1-ubyte.gz", 8)


def _idx(name, header):
    return np.frombuffer(
        gzip.decompress((FASHION_MNIST / name).read_bytes()), np.uint8, offset=header
    )


def _pixel_embeddings(database, queries):
    """Centred, reduced to 128 principal axes of the database, and of unit length."""
    mean = database.mean(axis=0)
    axes = np.linalg.eigh(np.cov(database, rowvar=False))[1][:, :-129:-1]
    reduced = [(images - mean) @ axes for images in (database, queries)]
    return [points / np.linalg.norm(points, axis=1, keepdims=True) for points in reduced]
