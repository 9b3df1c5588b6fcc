from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from daskgmm._starts.kmeans import nearest


@pytest.mark.parametrize(("n", "k"), [(500, 7), (7001, 400)])
def test_the_nearest_centres_are_scipys_on_any_threads(n, k):
    rng = np.random.default_rng(k)
    points, centres = rng.normal(size=(n, 9)), rng.normal(size=(k, 9))
    truth = cdist(points, centres).argmin(axis=1)
    assert_array_equal(nearest(points, centres), truth)
    with ThreadPoolExecutor(3) as pool:
        assert_array_equal(nearest(points, centres, pool.map), truth)
