"""Loop closure

A loop is closed when a vehicle comes back to a place and faces the same way. Each pose looks for
the nearest one within a radius, and a filter of its own leaves out the recent past. Since the angle
counts, a crossing or a street that is driven the other way closes no loop.

The drive through a grid of streets is simulated.
"""

import tempfile
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from manifold_milvus import ManifoldClient, Pose, plot

# In blocks of 100 metres.
CORNERS = [(0, 0), (3, 0), (3, 2), (1, 2), (1, -1), (2, -1), (2, 0), (3, 0), (3, 1), (4, 1)]
CORNERS += [(4, 3), (0, 3), (0, 2), (2, 2), (2, 1), (0, 1), (0, 0), (0.8, 0)]


def simulated_drive():
    """A pose every 2 metres, in the right-hand lane, and with some drift."""
    rng = np.random.default_rng(0)
    corners = 100 * np.array(CORNERS) @ [1, 1j]
    travelled = np.append(0, np.abs(np.diff(corners)).cumsum())
    way = np.interp(np.arange(0, travelled[-1], 2), travelled, corners)
    way = gaussian_filter1d(way, 4, mode="nearest")
    headings = np.angle(np.gradient(way))
    way += -2j * np.exp(1j * headings) + (rng.normal(0, 0.05, (len(way), 2)) @ [1, 1j]).cumsum()
    turns = Rotation.from_rotvec(np.outer(headings, [0, 0, 1])).as_matrix()
    return np.dstack([turns, np.column_stack([way.real, way.imag, np.zeros(len(way))])])


def main():
    poses = simulated_drive()
    keyframes = range(0, len(poses), 4)
    with tempfile.TemporaryDirectory() as folder, ManifoldClient(f"{folder}/drive.db") as client:
        # A turn by one radian counts as much as 10 metres.
        client.create_collection("poses", Pose(rotation_weight=10), sample=poses)
        client.insert("poses", poses, ids=range(len(poses)))
        results = client.search(
            "poses",
            ids=keyframes,
            limit=1,
            radius=5,
            filter="id < {recent}",
            filter_params=[{"recent": frame - 50} for frame in keyframes],
        )
    closures = [
        (frame, hit["id"]) for frame, hits in zip(keyframes, results, strict=True) for hit in hits
    ]
    print(f"{len(closures)} of {len(keyframes)} keyframes close a loop.")

    ax = plot.trajectory(poses, links=closures)
    ax.set(xlabel="east, m", ylabel="north, m")
    ax.legend(ax.get_legend_handles_labels()[0], ["loop closures"], loc="lower right")
    Path("output").mkdir(exist_ok=True)
    plot.save(ax, "output/loop_closure.png")


if __name__ == "__main__":
    main()
