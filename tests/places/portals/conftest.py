import pytest

from tests.places.portals import sealed_ray


@pytest.fixture(scope="session")
def cluster():
    with sealed_ray.cluster(num_cpus=2, resources={"gpu_like": 1}):
        yield


@pytest.fixture(autouse=True)
def _cluster_for_ray_places(request):
    place = getattr(request.node, "callspec", None) and request.node.callspec.params.get("place")
    if place and place.name == "ray":
        request.getfixturevalue("cluster")
