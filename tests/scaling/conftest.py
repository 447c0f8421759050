from tests.server.conftest import bench, cluster, work  # noqa: F401
