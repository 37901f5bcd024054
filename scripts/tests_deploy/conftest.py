import json
import shutil

import pytest
from cluster import GATEWAY, PROGRAMS, Namespace, Servers, run, start_control_plane
from kubelet import Kubelet


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("control-plane")) as servers:
        start_control_plane(servers)
        for name, has_gpu in (("gpu-1", "true"), ("gpu-2", "true"), ("cpu-1", "false")):
            metadata = {"name": name, "labels": {"nvidia.com/gpu.present": has_gpu}}
            host = {"apiVersion": "v1", "kind": "Node", "metadata": metadata}
            run("kubectl", "create", "-f-", input=json.dumps(host))
        yield


@pytest.fixture(scope="session")
def outside(control_plane, tmp_path_factory):
    """The etcd and the bucket of the examples. Gives the folder of their certificates and data."""
    with Servers(tmp_path_factory.mktemp("outside")) as servers:
        folder = servers.folder
        run(
            PROGRAMS / "kvdock", "tls", "init", folder, "--host=etcd.example,s3.example,sts.example"
        )
        url = f"https://{GATEWAY}:2379"
        servers.start(
            f"etcd --data-dir etcd --listen-client-urls {url} --advertise-client-urls {url} "
            f"--listen-peer-urls http://{GATEWAY}:2380 --cert-file node.pem --key-file node.key "
            "--client-cert-auth --trusted-ca-file ca.pem",
            (GATEWAY, 2379),
        )
        (folder / "s3/kvdock").mkdir(parents=True)
        shutil.copy(folder / "node.pem", folder / "public.crt")
        shutil.copy(folder / "node.key", folder / "private.key")
        keys = "aws_access_key_id = example\naws_secret_access_key = example-secret\n"
        (folder / "credentials").write_text(keys)
        servers.start(
            f"minio server s3 --address {GATEWAY}:9000 --certs-dir .",
            (GATEWAY, 9000),
            MINIO_ROOT_USER="example",
            MINIO_ROOT_PASSWORD="example-secret",
            MINIO_BROWSER="off",
            MINIO_UPDATE="off",
        )
        yield folder


@pytest.fixture
def kubelet_in(control_plane, tmp_path):
    """Makes a namespace with the Secret `kvdock-tls`, and gives what runs its pods."""
    made = []

    def make(name, pod_security="restricted"):
        namespace, tls = Namespace(name), tmp_path / "tls"
        namespace.create(pod_security)
        service = f"kvdock.{name}.svc.cluster.local"
        run(PROGRAMS / "kvdock", "tls", "init", tls, f"--host=*.{service},{service}")
        (tls / "ca.key").unlink()
        namespace.add_secret("kvdock-tls", tls)
        made.append(Kubelet(namespace, tmp_path))
        return made[-1]

    yield make
    for kubelet in made:
        kubelet.close()
