"""A real Kubernetes control plane with no kubelet, on a network that leads nowhere."""

import json
import os
import secrets
import socket
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(os.environ.get("KVDOCK_PROGRAMS", ROOT / "target/debug")).resolve()
# Where pods find the tests' own servers.
GATEWAY = "10.1.0.1"
_CONTROLLERS = "statefulset,daemonset,deployment,replicaset,garbagecollector,serviceaccount"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def wait_until(what, is_so, seconds=90):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)


class Servers:
    """Processes that end with a `with` block, the last one first."""

    def __init__(self, folder):
        self.folder, self._processes = folder, []

    def start(self, command, address=None, **variables):
        words = command.split()
        log = self.folder / f"{words[0]}.log"
        with log.open("a") as out:
            environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder), **variables}
            process = subprocess.Popen(
                words, cwd=self.folder, env=environment, stdout=out, stderr=out
            )
        self._processes.append(process)

        def listens():
            assert process.poll() is None, log.read_text()[-2000:]
            with socket.socket() as probe:
                return address is None or probe.connect_ex(address) == 0

        wait_until(f"{words[0]} listens", listens)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            process.kill()
            process.wait()


def start_control_plane(servers):
    """Also points kubectl and helm at it."""
    links = run("ip", "link", "show", "up")
    assert not links, "run these tests with scripts/lib/check-deploy.sh, which isolates them"
    for step in (
        "link set lo up",
        "link add pods up type bridge",
        f"addr add {GATEWAY}/16 dev pods",
    ):
        run("ip", *step.split())

    folder, token = servers.folder, secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},check,check,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": "certs/apiserver.crt"}
    config = {
        "current-context": "check",
        "contexts": [{"name": "check", "context": {"cluster": "check", "user": "check"}}],
        "users": [{"name": "check", "user": {"token": token}}],
        "clusters": [{"name": "check", "cluster": cluster}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    (folder / "kubeconfig").chmod(0o600)
    os.environ.update(KUBECONFIG=str(folder / "kubeconfig"), HOME=str(folder), HELM_DRIVER="secret")

    servers.start("etcd --data-dir etcd", ("127.0.0.1", 2379))
    servers.start(
        "kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 "
        f"--advertise-address {GATEWAY} --cert-dir certs --token-auth-file tokens "
        "--authorization-mode RBAC --endpoint-reconciler-type none "
        "--disable-admission-plugins TaintNodesByCondition --service-cluster-ip-range 10.0.0.0/24 "
        "--service-account-key-file accounts.key --service-account-signing-key-file accounts.key "
        "--service-account-issuer https://issuer.invalid",
        ("127.0.0.1", 6443),
    )
    ask = ["kubectl", "get", "--raw", "/readyz"]
    wait_until("it is ready", lambda: subprocess.run(ask, capture_output=True).returncode == 0)
    servers.start(
        "kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 "
        f"--controllers {_CONTROLLERS}"
    )
    _define_monitors()


def _define_monitors():
    """The Prometheus Operator's own definitions if they are at hand, or ones with no schema."""
    for kind in ("PodMonitor", "PrometheusRule"):
        plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        definition = json.dumps(
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{plural}.{group}"},
                "spec": {
                    "group": group,
                    "scope": "Namespaced",
                    "names": {"kind": kind, "plural": plural},
                    "versions": [{**version, "schema": {"openAPIV3Schema": schema}}],
                },
            }
        )
        if real := os.environ.get("KVDOCK_TEST_CRDS"):
            definition = (Path(real) / f"{group}_{plural}.yaml").read_text()
        run("kubectl", "create", "--filename=-", input=definition)
    run("kubectl", "wait", "--for=condition=Established", "crd", "--all")


class Namespace:
    def __init__(self, name):
        self.name = name

    def create(self, pod_security):
        run("kubectl", "create", "namespace", self.name)
        label = f"pod-security.kubernetes.io/enforce={pod_security}"
        run("kubectl", "label", "namespace", self.name, label)

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--warnings-as-errors", "-n", self.name, *arguments, **options)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def add_secret(self, name, *files, **texts):
        flags = [f"--from-file={file}" for file in files]
        flags += [f"--from-literal={key}={text}" for key, text in texts.items()]
        self.kubectl("create", "secret", "generic", name, *flags)

    def helm(self, verb, *flags):
        chart = ROOT / "deploy/helm/kvdock"
        return run("helm", *verb.split(), "kvdock", chart, "--namespace", self.name, *flags)

    def install(self, *flags):
        """Helm alone would let an unknown field, or a warning, pass."""
        rendered = self.helm("template", *flags)
        self.kubectl("apply", "--dry-run=server", "--validate=strict", "-f-", input=rendered)
        self.helm("install", *flags)
