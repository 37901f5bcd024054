"""Installs each form of the chart, and runs the pods that the real controllers make of it."""

import base64
import contextlib
import http.server
import json
import re
import secrets
import socket
import ssl
import threading
import urllib.parse

import pytest
from cluster import GATEWAY, ROOT, Namespace, run, wait_until
from kubelet import selects, size

SMALL_NODES = ("--set", "image.repository=kvdock,memory=128Mi,shards=1,flash.size=64Mi")
WITH_VLLM = ("--set", "vllm.enabled=true,vllm.image=vllm")
TOKEN = "/var/lib/kvdock/engines.token"
NAMES = [f"block-{n}" for n in range(12)]


def example(form):
    return ("--values", ROOT / f"deploy/helm/examples/{form}.yaml", *SMALL_NODES)


def add_tokens(namespace):
    tokens = {name: f"kvdock1:{name}:{secrets.token_hex(32)}" for name in ("default", "engines")}
    namespace.add_secret("kvdock-tokens", **tokens)


def add_etcd_secret(namespace, outside):
    files = (outside / name for name in ("ca.pem", "client.pem", "client.key"))
    namespace.add_secret("kvdock-etcd", *files)


def engine_of(kubelet):
    (engine,) = (pod for pod in kubelet.pods.values() if pod.container["name"] == "vllm")
    return engine


def ask(pod, command):
    return json.loads(pod.execute("kvdock", "--json", *command.split()))


def store(pod):
    script = 'for name; do echo "$name" >/dev/shm/in; kvdock put "$name" /dev/shm/in; done'
    pod.execute("sh", "-ec", script, "-", *NAMES)


def hits(pod):
    script = (
        'for name; do kvdock get "$name" --output /dev/shm/out >&2 && cat /dev/shm/out; done; :'
    )
    return pod.execute("sh", "-c", script, "-", *NAMES).split()


def states(pod):
    return {node["name"]: node["state"] for node in ask(pod, "cluster status")["nodes"]}


def all_serving(count):
    return {f"kvdock-{n}": "serving" for n in range(count)}


def assert_memory_fits(pod):
    line = re.search("the most memory that it takes(.*)", pod.log())[1]
    parts = re.findall(r'="?([\d.]+) ?([KMG])iB', line)
    most = sum(float(number) * 1024 ** (1 + "KMG".index(unit)) for number, unit in parts)
    assert len(parts) == 3 and most < size(pod.container["resources"]["limits"]["memory"])


def scrape(kubelet):
    """The page of each node, fetched as the PodMonitor says."""
    monitor = kubelet.namespace.get("podmonitor/kvdock")["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    tls = endpoint["tlsConfig"]
    ca = kubelet.namespace.get("secret", tls["ca"]["secret"]["name"])["data"][
        tls["ca"]["secret"]["key"]
    ]
    context, pages = ssl.create_default_context(cadata=base64.b64decode(ca).decode()), []
    for pod in kubelet.pods.values():
        if selects(monitor["selector"]["matchLabels"], pod):
            plain = socket.create_connection((pod.address, pod.port(endpoint["port"])), 10)
            with context.wrap_socket(plain, server_hostname=tls["serverName"]) as secure:
                secure.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
                pages.append(secure.makefile().read())
    return pages


def egress_ports(namespace):
    rules = namespace.get("networkpolicy/kvdock")["spec"]["egress"]
    return {port["port"] for rule in rules for port in rule["ports"]}


def test_a_fleet_with_flash_a_bucket_monitors_and_an_engine(kubelet_in, outside, tmp_path):
    kubelet = kubelet_in("fleet")
    namespace, flags = kubelet.namespace, (*example("fleet"), "--set", "cold.config.keep=all")
    add_etcd_secret(namespace, outside)
    namespace.add_secret("kvdock-bucket", outside / "credentials", outside / "ca.pem")
    namespace.install(*flags)
    kubelet.settle()
    first = kubelet.pods["kvdock-0"]
    assert states(first) == all_serving(3)
    assert_memory_fits(first)
    version = first.execute("kvdockd", "--version").split()[1]
    assert first.container["image"] == f"kvdock:{version}"
    ask(first, f"tenant add engines -o {TOKEN}")
    namespace.add_secret("kvdock-tokens", engines=first.execute("cat", TOKEN))
    namespace.helm("upgrade", *flags, *WITH_VLLM)
    kubelet.settle()
    assert kubelet.pods["kvdock-0"] is first, "nothing that the nodes read has changed"
    engine = engine_of(kubelet)
    store(engine)
    assert engine.execute("ls", "/etc/kvdock/tls").split() == ["ca.pem", "client.key", "client.pem"]

    def are_buckets_up():
        return ["\nkvdock_cold_tier_up 1\n" in page for page in scrape(kubelet)] == [True] * 3

    wait_until("each node has a prefix of its own", are_buckets_up)
    assert {path.name for path in (outside / "s3/kvdock/production").iterdir()} == set(
        all_serving(3)
    )
    assert egress_ports(namespace) == {53, 2379, 7460, 9000}
    for kind, key in (("poddisruptionbudget", "selector"), ("networkpolicy", "podSelector")):
        labels = namespace.get(kind, "kvdock")["spec"][key]["matchLabels"]
        assert {name for name, pod in kubelet.pods.items() if selects(labels, pod)} == set(
            all_serving(3)
        )

    # The alerts' own tests, under the job's name that the operator gives.
    (tmp_path / "alerts.yml").write_text(json.dumps(namespace.get("prometheusrule/kvdock")["spec"]))
    tests = (ROOT / "deploy/prometheus/alerts.test.yml").read_text()
    (tmp_path / "tests.yml").write_text(re.sub('(job="|job: )kvdock', r"\1fleet/kvdock", tests))
    run("promtool", "test", "rules", tmp_path / "tests.yml")

    # With no bucket, only flash can have kept the blocks.
    namespace.helm("upgrade", *flags, *WITH_VLLM, "--set", "cold.url=")
    kubelet.settle()
    assert kubelet.pods["kvdock-0"] is not first
    wait_until("every block is a hit", lambda: hits(engine) == NAMES)


def test_a_small_fleet_on_raw_devices_grows_shrinks_and_restarts(kubelet_in):
    kubelet = kubelet_in("small")
    namespace = kubelet.namespace
    flags = (*example("small"), *WITH_VLLM, "--set", "flash.volumeMode=Block")
    add_tokens(namespace)
    namespace.install(*flags)
    kubelet.settle()
    engine, first = engine_of(kubelet), kubelet.pods["kvdock-0"]
    store(engine)
    namespace.kubectl("rollout", "restart", "statefulset/kvdock")
    kubelet.settle()
    assert kubelet.pods["kvdock-0"] is not first
    wait_until("flash has kept every block", lambda: hits(engine) == NAMES)

    with pytest.raises(AssertionError, match=r"set routes\.epoch to 2"):
        namespace.helm("upgrade", *flags, "--set", "replicas=3")
    first = kubelet.pods["kvdock-0"]
    for change, wanted in (
        ("replicas=3,routes.epoch=2", all_serving(3)),
        (
            "replicas=3,routes.epoch=3,routes.drained={kvdock-2}",
            all_serving(2) | {"kvdock-2": "drained"},
        ),
        ("replicas=2,routes.epoch=4", all_serving(2)),
    ):
        namespace.helm("upgrade", *flags, "--set", change)
        kubelet.settle()
        wait_until(change, lambda wanted=wanted: states(first) == wanted)
        wait_until("no hit is lost", lambda: hits(engine_of(kubelet)) == NAMES)


def test_a_node_on_each_gpu_host_serves_that_hosts_engines_over_shared_memory(kubelet_in):
    kubelet = kubelet_in("host", "privileged")
    add_tokens(kubelet.namespace)
    kubelet.namespace.install(*example("host"), *WITH_VLLM, "--set", "monitoring.podMonitor=true")
    kubelet.settle()
    engine = engine_of(kubelet)
    # The engine's own tests run the README's recipe.
    flag, transfer = engine.container["args"][1:]
    assert f"{flag} \\\n  '{transfer}'" in (ROOT / "README.md").read_text()
    assert sorted(pod.host for pod in kubelet.pods.values() if pod is not engine) == [
        "gpu-1",
        "gpu-2",
    ]
    assert re.search(r"link\s+shm", engine.execute("kvdock", "stats"))
    store(engine)
    stored = (
        re.search(r'stored_bytes_total{tenant="engines"} (\d+)', page)[1]
        for page in scrape(kubelet)
    )
    assert sorted(int(count) > 0 for count in stored) == [False, True]

    kubelet.namespace.kubectl("rollout", "restart", "daemonset/kvdock")
    kubelet.settle()
    assert hits(engine) == NAMES
    assert re.search(r"link\s+shm", engine.execute("kvdock", "stats"))


@contextlib.contextmanager
def token_service(outside, users):
    """A mock of STS that has the API server check each token, and adds its owner to `users`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            form = urllib.parse.parse_qs(
                self.rfile.read(int(self.headers["Content-Length"])).decode()
            )
            spec = {"token": form["WebIdentityToken"][0], "audiences": ["bucket"]}
            review = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec}
            answer = json.loads(run("kubectl", "create", "-f-", "-ojson", input=json.dumps(review)))
            users.append(answer["status"]["user"]["username"])
            body = (
                b"<R><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>example</AccessKeyId>"
                b"<SecretAccessKey>example-secret</SecretAccessKey><SessionToken/>"
                b"<Expiration>2999-01-01T00:00:00Z</Expiration>"
                b"</Credentials></AssumeRoleWithWebIdentityResult></R>"
            )
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(outside / "node.pem", outside / "node.key")
    with http.server.HTTPServer((GATEWAY, 8443), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()


def test_a_node_without_tls_reaches_its_bucket_by_its_service_account(kubelet_in, outside):
    kubelet, users = kubelet_in("identity"), []
    add_tokens(kubelet.namespace)
    kubelet.namespace.add_secret("ca", outside / "ca.pem")
    values = [
        "form=small,replicas=1,tls.secret=,trustedFabric=true",
        "cold.url=s3://kvdock/identity,cold.webIdentityAudience=bucket,cold.caSecret=ca",
        "cold.config.endpoint=https://s3.example:9000,cold.config.sts_endpoint=https://sts.example:8443",
    ]
    with token_service(outside, users):
        kubelet.namespace.install(*SMALL_NODES, "--set", ",".join(values))
        kubelet.settle()
        wait_until("it has the bucket", lambda: "cold tier ready" in kubelet.pods["kvdock-0"].log())
    assert set(users) == {"system:serviceaccount:identity:kvdock"}
    assert egress_ports(kubelet.namespace) == {53, 7460, 8443, 9000}


def test_the_chart_takes_over_from_the_manifests_of_the_last_release(kubelet_in, outside, tmp_path):
    kubelet = kubelet_in("kvdock")
    namespace = kubelet.namespace
    add_etcd_secret(namespace, outside)
    old = (ROOT / "tests/golden/kustomization.yaml").read_text()
    old = old.replace('"8GiB"', '"128MiB"\n    etcd_prefix = "/old"').replace(
        "shards = 4", "shards = 1"
    )
    run("kubectl", "apply", "-f-", input=old)
    kubelet.settle()
    first = kubelet.pods["kvdock-0"]
    ask(first, f"tenant add engines -o {TOKEN}")

    guide = (
        (ROOT / "deploy/helm/README.md").read_text().partition("## Upgrading from the manifests")[2]
    )
    values = {
        "image": {"repository": "kvdock"},
        "memory": "128Mi",
        "shards": 1,
        "etcd": {"endpoints": ["https://etcd.example:2379"], "prefix": "/old"},
    }
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    run("bash", "-ec", re.search(r"```sh\n(.*?)```", guide, re.DOTALL)[1], cwd=tmp_path)
    assert namespace.get("pod/kvdock-0")["metadata"]["uid"] == first.metadata["uid"]
    kubelet.settle()
    new = kubelet.pods["kvdock-0"]
    assert new is not first and states(new) == all_serving(3)
    assert ask(new, f"stats --token-file {TOKEN}")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("form=fleet", "list your etcd"),
        ("etcd.endpoints={http://etcd:2379}", "use https in etcd.endpoints"),
        ("form=small,image.repository=", "set image.repository"),
        ("form=small,tls.secret=", "set trustedFabric"),
        ("form=small,memory=8GB", "memory"),
        ("form=small,replica=2", "replica"),
        ("form=small,cold.url=s3://bucket", "needs exactly one of"),
        ("form=small,vllm.enabled=true", "set vllm.image"),
        ("form=small,monitoring.alerts=true", "needs monitoring.podMonitor"),
        ("form=host", "pick the GPU hosts"),
        ("form=host,nodeSelector.a=b,flash.volumes=1", "host.flashPaths"),
        ("form=small,image.repository=r.example/kvdock:1", "give that in image.tag"),
        ("form=small,config.memory=32GiB", "not config.memory"),
        ("form=small,host.flashPaths={/mnt}", "set flash.volumes"),
        ("form=small,cold.url=s3://bucket,cold.webIdentityAudience=sts", "needs role_arn"),
        ("form=small,routes.drained={kvdock2}", "not among the pods"),
        ("form=small,vllm.enabled=true,vllm.image=vllm,vllm.tenant=search", "set vllm.tenant"),
    ],
)
def test_values_that_cannot_work_are_refused_by_cause(values, cause):
    with pytest.raises(AssertionError, match=f"(?s)Error: .*{cause}"):
        Namespace("any").helm("template", *SMALL_NODES, "--set", values)
